"""How large a lead rounding alone could give, on the subject whose claim is being tested."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple


class Rounding(NamedTuple):
    """How far a number may move: by the larger of these two."""

    absolute: float
    share: float

    def could_give(self, value: float, limit: float) -> bool:
        return math.isclose(value, limit, abs_tol=self.absolute, rel_tol=self.share)


FLOAT32 = Rounding(5e-4, 1e-5)
"""An edit with no effect moved Pythia's log-probabilities by 2e-4."""
_HALF = {"float16": Rounding(0.5, 0.05), "bfloat16": Rounding(0.75, 0.15)}
"""As the tolerances of snapshots, except that in float16 an edit of a millionth moved Pythia's log-probabilities by 0.39."""
_DIGITS = {"float32": 24, "float16": 11, "bfloat16": 8}
_LOGIT_STEPS = 2
"""A log-probability is a difference of logits, and each may be rounded the other way."""


def step_at(size: float, dtype: str) -> float:
    """The gap between two neighbouring numbers of about this size."""
    return math.ldexp(1, math.frexp(size)[1] - _DIGITS[dtype])


class Precision(NamedTuple):
    dtype: str = "float32"
    logit_size: Callable[[], float] = float
    """How far from zero the model's top logits lie. Pythia's are so large that bfloat16 has only every fourth number."""

    def could_give(self, value: float, limit: float, relative: bool) -> bool:
        """With `relative`, they are shares or ratios. Only two that are above zero have a size to go by."""
        if not (half := _HALF.get(self.dtype)):
            return FLOAT32.could_give(value, limit)
        steps = _LOGIT_STEPS * step_at(self.logit_size(), self.dtype)
        if not relative or min(value, limit) <= 0:
            return Rounding(max(half.absolute, steps), half.share).could_give(value, limit)
        could_be_probabilities = max(value, limit) < 1
        return Rounding(FLOAT32.absolute, half.share).could_give(value, limit) or (
            could_be_probabilities and abs(_log_odds(value) - _log_odds(limit)) <= steps
        )


def _log_odds(probability: float) -> float:
    """It moves as far as the logit does."""
    return math.log(probability / (1 - probability))


_PRECISION = ContextVar[Precision]("precision")


def precision() -> Precision:
    return _PRECISION.get(Precision())


@contextmanager
def measured_with(given: Precision) -> Iterator[None]:
    token = _PRECISION.set(given)
    try:
        yield
    finally:
        _PRECISION.reset(token)
