"""Keeps the garbage collector from taking a third of a short run. Only our own commands and claim runs use it."""

import gc
from collections.abc import Callable
from functools import partial


def collect_seldom() -> Callable[[], None]:
    """A run makes many small objects and keeps them all. Returns what undoes this."""
    before = gc.get_threshold()
    gc.set_threshold(500_000, *before[1:])
    return partial(gc.set_threshold, *before)
