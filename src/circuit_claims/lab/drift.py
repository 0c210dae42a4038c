"""How far two runs of one model may differ by rounding alone, and where two of them differ by more.

Activations are compared as a share of the largest that is watched with them. In half precision, probabilities that
are near enough agree whatever their ratio, and tokens that nearly tie may change order.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple, NotRequired, TypedDict

from circuit_claims.lab.outcome import Outcome
from circuit_claims.lab.rounding import step_at
from circuit_claims.spec.edits import Edit, Feature
from circuit_claims.spec.request import Measurement, Setting


class Tolerance(NamedTuple):
    logprob: float
    activation: float
    """A share of the largest activation among the features that are watched together."""
    floor: float = 0.0
    """Probabilities within this of each other agree, whatever their ratio."""
    activation_floor: float = 0.0


# Derived from measured drift: docs/verify.md has the figures, and benchmarks/drift.py measures them.
TOLERANCES = {
    "float32": Tolerance(1e-3, 1e-3),
    "float16": Tolerance(0.2, 0.05, 0.01),
    "bfloat16": Tolerance(0.75, 0.15, 0.02),
}
_LIKELY_LOGIT = 20
"""Likely tokens' logits lie between 16 and 32."""
_NO_ATTENTION = 1e-6
"""Shares of attention within this of each other agree, whatever their ratio."""
_DIFFERENCES_SHOWN = 3

Ranking = Sequence[tuple[str, float | None]]


def within_rounding(margin: float | None, dtype: str) -> bool:
    """Whether one step of a logit could undo a lead. The slack is for figures that were printed short."""
    return margin is not None and abs(margin) <= 1.05 * step_at(_LIKELY_LOGIT, dtype)


class Outline(TypedDict):
    """What is compared of a measurement, and so what a snapshot holds."""

    prediction: str
    lead: float | None
    top: Ranking
    answers: dict[str, float | None]
    activations: dict[str, list[float]]
    attention: NotRequired[dict[str, list[float]]]


def outline(measurement: Measurement) -> Outline:
    found: Outline = {
        "prediction": measurement.prediction,
        "lead": measurement.lead,
        "top": [(token.text, token.p) for token in measurement.top_tokens],
        "answers": dict(measurement.answers),
        "activations": {name: list(values) for name, values in measurement.activations.items()},
    }
    if measurement.patterns:
        found["attention"] = {name: list(values) for name, values in measurement.patterns.items()}
    return found


class Pair(NamedTuple):
    """Two readings of one setting."""

    setting: Setting
    old: Outline
    new: Outline


Thresholds = Callable[[str, Sequence[Feature]], Sequence[float] | None]
"""Where features start to fire on a prompt, if that can be known."""


def thresholds_name(prompt: str, features: Sequence[Feature]) -> str:
    """Under which a record keeps them."""
    return f"thresholds of {' '.join(f'{layer}/{index}' for layer, index in features)} on {prompt}"


def agree(
    pairs: Mapping[str, Pair], tolerance: Tolerance, thresholds: Thresholds, donors: Iterable[Pair] = ()
) -> Outcome:
    """Holds if no pair differs by more than rounding.

    Rounding can carry a feature across its threshold, from zero to a large value. That is no difference. But an
    edit of that feature is then another edit, so its pair is not tested. `donors` are further unedited prompts.
    """
    crossed_when_clean: dict[str, set[Feature]] = {}
    for pair in [*pairs.values(), *donors]:
        if not pair.setting.edits:
            crossed_when_clean[pair.setting.prompt] = _crossings(pair, tolerance, thresholds)[0]
    found, untested = [], []
    for label, pair in pairs.items():
        crossed, new = _crossings(pair, tolerance, thresholds)
        changes = list(differences(pair.old, new, tolerance))
        if changes and _edits_differ(pair.setting, crossed, crossed_when_clean):
            untested.append(label)
        else:
            found += [f"{label}: {change}" for change in changes]
    rule = (
        f"log-probabilities agree within {tolerance.logprob:g}, "
        f"and activations within {tolerance.activation:g} of their largest"
    )
    agreed = len(pairs) - len(untested)
    observed = "; ".join(found[:_DIFFERENCES_SHOWN]) or f"{agreed} measurements agree"
    return Outcome(agreed > 0 and not found, rule, None, observed, untested=tuple(untested))


def _edits_differ(setting: Setting, crossed: set[Feature], when_clean: Mapping[str, set[Feature]]) -> bool:
    for edit in setting.edits:
        if isinstance(edit, Edit):
            donors = edit.donor if isinstance(edit.donor, tuple) else (edit.donor or setting.prompt,)
            at_sources = [when_clean.get(donor, set()) for donor in donors if edit.scale]
            if not crossed.union(*at_sources).isdisjoint(edit.features):
                return True
    return False


def _crossings(pair: Pair, tolerance: Tolerance, thresholds: Thresholds) -> tuple[set[Feature], Outline]:
    """The features that are zero in one reading and barely on in the other, and `new` with those undone."""
    crossed, activations = set(), dict(pair.new["activations"])
    for watch in pair.setting.watch:
        before, after = pair.old["activations"].get(watch.name, []), list(activations.get(watch.name, []))
        if len(before) != len(after):
            continue
        flipped = [i for i, (a, b) in enumerate(zip(before, after, strict=True)) if (a == 0) != (b == 0)]
        if not flipped or (limits := thresholds(pair.setting.prompt, watch.features)) is None:
            continue
        allowed = _allowed(before, after, tolerance)
        for i in flipped:
            feature = i % len(watch.features)  # activations are listed position by position
            if max(before[i], after[i]) <= limits[feature] + allowed:
                crossed.add(watch.features[feature])
                after[i] = before[i]
        activations[watch.name] = after
    return crossed, {**pair.new, "activations": activations}


def differences(old: Outline, new: Outline, tolerance: Tolerance) -> Iterator[str]:
    """Near-ties may change order, and what `old` leaves null is not compared."""
    leads = [lead for lead in (old["lead"], new["lead"]) if lead is not None]
    if old["prediction"] != new["prediction"] and max(leads, default=math.inf) > 2 * tolerance.logprob:
        yield f"the prediction went from {old['prediction']!r} to {new['prediction']!r}"
    for answer, p in old["answers"].items():
        if p is not None and not _close(p, new["answers"].get(answer) or 0.0, tolerance):
            yield f"the probability of {answer!r} went from {p} to {new['answers'].get(answer)}"
    shown = new["top"][: len(old["top"])]
    if _misplaced(old["top"], new["top"], tolerance) or _misplaced(shown, old["top"], tolerance):
        yield f"the top tokens went from {_listed(old['top'])} to {_listed(new['top'])}"
    for name, before in old["activations"].items():
        after = new["activations"].get(name, [])
        allowed = _allowed(before, after, tolerance)
        if len(before) != len(after) or any(abs(a - b) > allowed for a, b in zip(before, after, strict=True)):
            yield f"the activations of {name} went from {before} to {after}"
    for name, before in old.get("attention", {}).items():
        after = new.get("attention", {}).get(name, [])
        agree = partial(_close, tolerance=tolerance._replace(floor=max(tolerance.floor, _NO_ATTENTION)))
        if len(before) != len(after) or not all(map(agree, before, after, strict=True)):
            yield f"the attention of {name} went from {before} to {after}"


def _allowed(before: Sequence[float], after: Sequence[float], tolerance: Tolerance) -> float:
    return tolerance.activation_floor + tolerance.activation * max(map(abs, [*before, *after]), default=0)


def _misplaced(ranking: Ranking, others: Ranking, tolerance: Tolerance) -> bool:
    """Whether a token of `ranking` is not among `others`, though likely enough to have been listed there."""
    last = others[-1][1] if others else None
    for text, p in ranking:
        if p is None or last is None or p <= last or _close(p, last, tolerance):
            continue
        if not any(text == other and q is not None and _close(p, q, tolerance) for other, q in others):
            return True
    return False


def _listed(ranking: Ranking) -> str:
    return ", ".join(f"{text!r} {p}" for text, p in ranking)


def _close(p: float, q: float, tolerance: Tolerance) -> bool:
    return abs(p - q) <= tolerance.floor or (min(p, q) > 0 and abs(math.log(p / q)) <= tolerance.logprob)
