"""How large a lead rounding alone could give, in the dtype of the subject whose claim is being tested."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple


class Rounding(NamedTuple):
    """How far a number may move: by the larger of these two."""

    absolute: float
    share: float

    def could_give(self, value: float, limit: float) -> bool:
        return math.isclose(value, limit, abs_tol=self.absolute, rel_tol=self.share)


ROUNDING = {
    "float32": Rounding(5e-4, 1e-5),
    "float16": Rounding(0.5, 0.05),
    "bfloat16": Rounding(0.75, 0.15),
}
"""An edit with no effect moved Pythia's log-probabilities by 2e-4 in float32, and one of a millionth by 0.39 in float16.

The rest are the tolerances of snapshots, in `drift.py`.
"""
DTYPE = ContextVar("dtype", default="float32")


@contextmanager
def measured_in(dtype: str) -> Iterator[None]:
    token = DTYPE.set(dtype)
    try:
        yield
    finally:
        DTYPE.reset(token)
