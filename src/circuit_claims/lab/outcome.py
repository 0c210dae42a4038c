"""How a case came out, and ways to build and combine outcomes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from pydantic import JsonValue

from circuit_claims.errors import ClaimsError, NotTested, Untrusted
from circuit_claims.lab.marks import MARKS, Mark
from circuit_claims.lab.rounding import Precision, precision
from circuit_claims.spec.charts import Chart
from circuit_claims.spec.estimate import Estimate
from circuit_claims.spec.request import Measurement
from circuit_claims.spec.stored import as_stored, plain

_FAILURES_SHOWN = 3


@dataclass(frozen=True)
class Outcome:
    """What `check` takes. A margin is positive, or zero, on the side where the rule holds."""

    holds: bool
    rule: str
    margin: float | None = None
    observed: str = ""
    marks: tuple[Mark, ...] = ()
    details: dict[str, JsonValue] = field(default_factory=dict)
    charts: tuple[Chart, ...] = ()
    evidence: tuple[Measurement, ...] = ()
    untested: tuple[str, ...] = ()
    """Parts of the case that could not be tested, and about which it says nothing."""
    log_margin: bool = False
    """Whether the margin is in log-probability, so that it can be held against the dtype's rounding."""
    undecided: str | None = None
    """Why it is inconclusive, if it is. It then does not hold, and is no refutation either."""

    unjudged: str | None = None
    """Why it is only shown, if it is. It then neither holds nor is refuted."""
    parts: tuple[int, int] | None = None
    """If it is made of several: how many of them met the rule, and how many were tested."""

    def __post_init__(self) -> None:
        for name in ("holds", "margin"):
            object.__setattr__(self, name, plain(getattr(self, name)))
        if self.details:
            object.__setattr__(self, "details", as_stored(self.details, f"a detail of {self.rule!r}"))
        if not isinstance(self.holds, bool):
            raise TypeError(f"an outcome holds or not: got {self.holds!r}, not a bool")
        if self.margin is not None and not math.isfinite(self.margin):
            raise ClaimsError(f"the margin of {self.rule!r} is {self.margin}")

    def __bool__(self) -> bool:
        return self.holds

    def marked(self, **applies: bool) -> Self:
        """`confounded`: something other than the tested edit gives this too. `implied`: it could not differ.

        `seen`: some of what it tests was looked at when the features were made or chosen.
        """
        able = [mark for mark, meaning in MARKS.items() if meaning.is_given]
        if unknown := applies.keys() - set(able):
            raise TypeError(f"marked() takes {', '.join(able)}, and not {min(unknown)}")
        return replace(self, marks=self.marks + tuple(mark for mark in able if applies.get(mark)))

    def inconclusive(self, why: str) -> Self:
        """It was measured, and came too near the rule's edge to tell. Its figures are still recorded."""
        return replace(self, holds=False, undecided=why)

    def not_judged(self, why: str) -> Self:
        """Its figures are shown, and pass no judgement: a paper's number on other stimuli, for example."""
        details = {key: value for key, value in self.details.items() if key not in ("within", "limit")}
        nothing: dict[str, Any] = {"holds": False, "margin": None, "undecided": None, "log_margin": False}
        return replace(self, rule=f"none, since {why}", unjudged=why, details=details, **nothing)

    def as_a_rate(self) -> Self:
        """For a control that only describes: how often its rule is met is reported, and not judged."""
        counted = replace(self, parts=self.parts or (int(self.holds), 1))
        return counted.not_judged(f"this only counts how often {self.rule}")

    def showing(self, *charts: Chart, **details: Any) -> Self:
        """With charts for the report, and any other figures for the record."""
        return replace(self, charts=self.charts + charts, details=self.details | details)


def require(outcome: Outcome, otherwise: str, *, whole_claim: bool = False) -> None:
    """A precondition: without it the case is not tested, since it could only pass vacuously.

    With `whole_claim`, the claim then cannot hold either.
    """
    if not outcome.holds:
        raise (Untrusted if whole_claim else NotTested)(f"{otherwise}: {outcome.observed}")


def exceeds(
    value: float | Estimate, limit: float | Estimate, rule: str, observed: str = "", *, relative: bool = False
) -> Outcome:
    """Holds when `value` is strictly above `limit`. `rule` says in words what that means.

    Either may be an estimate. It then holds if its whole interval agrees, is refuted if none of it does, and is
    otherwise inconclusive. So is a lead that rounding could give: in float32, 0.0005 or 0.001% of a large number.
    Compare small probabilities by their logarithms.

    A claim test in bfloat16 needs a larger lead: over 0.75, over 15% of the larger number, and over twice the gap between
    neighbouring values of the model's top logits. In float16 the first two are 0.5 and 5%. For shares and ratios, give
    `relative=True`, which drops the first if both numbers are above zero. Two numbers under 1 could be probabilities, so
    their log-odds must then differ by twice that gap. An estimate, and any call outside a claim test, are held to
    float32's lead alone.
    """
    outcome, ours, theirs = _strictly_above(value, limit, rule, observed), _centre(value), _centre(limit)
    is_estimated = isinstance(value, Estimate) or isinstance(limit, Estimate)
    used = Precision() if is_estimated else precision()
    if outcome.holds and used.could_give(ours, theirs, relative):
        remedy = "" if used.dtype == "float32" else f" in {used.dtype} (float32 can tell)"
        return outcome.inconclusive(f"rounding alone could give a lead of {ours - theirs:.2g}{remedy}")
    return outcome


def _strictly_above(value: float | Estimate, limit: float | Estimate, rule: str, observed: str) -> Outcome:
    estimates = [each for each in (value, limit) if isinstance(each, Estimate)]
    if len(estimates) == 2:
        raise ClaimsError(
            "exceeds: compare two samples by one estimate, such as mean(after - before) against 0"
        )
    (least, most), (lowest_limit, highest_limit) = _ends(value), _ends(limit)
    margin = float(f"{least - highest_limit:.7g}")
    if not estimates:
        return Outcome(
            least > highest_limit, rule, margin, observed or f"{least:.4g} against {highest_limit:.4g}"
        )
    [estimate] = estimates
    bound, side = (highest_limit, "above") if estimate is value else (least, "below")
    needed = f"{side} {estimate.written(bound)}"
    outcome = Outcome(
        least > highest_limit,
        rule,
        margin,
        "; ".join(filter(None, [f"{estimate}, which must be {needed}", observed])),
    ).showing(**estimate.details(), limit=bound)
    is_undecided = not outcome.holds and most > lowest_limit
    return outcome.inconclusive(f"only a part of the interval is {needed}") if is_undecided else outcome


def _centre(number: float | Estimate) -> float:
    return number.value if isinstance(number, Estimate) else float(number)


def _ends(number: float | Estimate) -> tuple[float, float]:
    return (number.low, number.high) if isinstance(number, Estimate) else (float(number), float(number))


def every(outcomes: Sequence[Outcome | None], labels: Sequence[str], rule: str) -> Outcome:
    """Holds when all do. None stands for a part that could not be tested, and at least one must be."""
    parts = list(zip(labels, outcomes, strict=True))
    tested = [(label, each) for label, each in parts if each is not None and not each.unjudged]
    untested = [label for label, each in parts if each is None or each.unjudged]
    if not tested:
        raise NotTested(
            f"none of its {len(parts)} parts could be tested" if parts else "it has no parts to test"
        )
    failing = [each for _, each in tested if not each.holds]
    undecided = [each.undecided for each in failing]
    details: dict[str, JsonValue] = {label: each.details for label, each in tested if each.details}
    untested += [f"{label}: {part}" for label, outcome in tested for part in outcome.untested]
    failures = [f"{label}: {outcome.observed}" for label, outcome in tested if not outcome.holds]
    observed = [f"{len(tested) - len(failures)} of {len(tested)} hold", *failures[:_FAILURES_SHOWN]]
    if len(failures) > _FAILURES_SHOWN:
        observed.append(f"and {len(failures) - _FAILURES_SHOWN} more")
    margins = [outcome.margin for _, outcome in tested if outcome.margin is not None]
    return Outcome(
        holds=not failures,
        rule=rule,
        margin=min(margins, default=None),
        observed="; ".join(observed),
        marks=tuple(dict.fromkeys(mark for _, outcome in tested for mark in outcome.marks)),
        details={"parts": details} if details else {},
        charts=tuple(chart for _, each in tested for chart in each.charts),
        evidence=tuple(measurement for each in failing for measurement in each.evidence),
        untested=tuple(untested),
        parts=(len(tested) - len(failing), len(tested)),
        undecided=undecided[0] if undecided and all(undecided) else None,  # a clear failure decides it
        log_margin=len(margins) == len(tested) and all(outcome.log_margin for _, outcome in tested),
    )
