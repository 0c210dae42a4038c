"""Keeps the garbage collector from taking a third of a short run."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial


def collect_seldom() -> Callable[[], None]:
    """A run makes many small objects and keeps them all. Returns what undoes this."""
    before = gc.get_threshold()
    gc.set_threshold(500_000, *before[1:])
    return partial(gc.set_threshold, *before)


@contextmanager
def long_lived() -> Iterator[None]:
    """For importing torch, whose objects no later collection then has to walk."""
    restore = collect_seldom()
    gc.collect()
    try:
        yield
    finally:
        gc.freeze()
        restore()
