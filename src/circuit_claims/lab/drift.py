"""How far two runs of one model may differ by rounding alone, and where two of them differ by more."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from circuit_claims.spec.request import Measurement


class Tolerance(NamedTuple):
    logprob: float
    activation: float
    """A share of the supernode's largest activation."""
    floor: float = 0.0
    """Probabilities within this of each other agree, whatever their ratio."""


# Derived from measured drift: docs/claims.md has the figures, and benchmarks/drift.py measures them.
TOLERANCES = {
    "float32": Tolerance(1e-3, 1e-3),
    "float16": Tolerance(0.2, 0.05, 0.01),
    "bfloat16": Tolerance(0.75, 0.15, 0.02),
}


def outline(measurement: Measurement) -> dict[str, Any]:
    """What a snapshot holds of one condition."""
    return {
        "prediction": measurement.prediction,
        "lead": measurement.lead,
        "top": [[token.text, token.p] for token in measurement.top_tokens],
        "answers": dict(measurement.answers),
        "activations": {name: list(values) for name, values in measurement.activations.items()},
    }


def differences(old: dict[str, Any], new: dict[str, Any], tolerance: Tolerance) -> Iterator[str]:
    """Between two outlines. Near-ties may change order, and what `old` leaves null is not compared."""
    leads = [lead for lead in (old["lead"], new["lead"]) if lead is not None]
    if old["prediction"] != new["prediction"] and max(leads, default=math.inf) > 2 * tolerance.logprob:
        yield f"the prediction went from {old['prediction']!r} to {new['prediction']!r}"
    for answer, p in old["answers"].items():
        if p is not None and not _close(p, new["answers"].get(answer) or 0.0, tolerance):
            yield f"the probability of {answer!r} went from {p} to {new['answers'].get(answer)}"
    yield from _ranking_differences(old["top"], new["top"], tolerance)
    for name, before in old["activations"].items():
        after = new["activations"].get(name, [])
        allowed = tolerance.activation * max(map(abs, [*before, *after]), default=0)
        if len(before) != len(after) or any(abs(a - b) > allowed for a, b in zip(before, after, strict=True)):
            yield f"the activations of {name} went from {before} to {after}"


def _ranking_differences(old: Sequence[Any], new: Sequence[Any], tolerance: Tolerance) -> Iterator[str]:
    """A token may leave or enter the list only past its last entry."""
    for ranking, others in ((old, new), (new[: len(old)], old)):
        for text, p in ranking:
            if p is None or others[-1][1] is None:
                continue
            alike = any(text == other and _close(p, q, tolerance) for other, q in others)
            if not alike and p > others[-1][1] and not _close(p, others[-1][1], tolerance):
                yield f"the top tokens went from {old} to {new}"
                return


def _close(p: float, q: float, tolerance: Tolerance) -> bool:
    return abs(p - q) <= tolerance.floor or (min(p, q) > 0 and abs(math.log(p / q)) <= tolerance.logprob)
