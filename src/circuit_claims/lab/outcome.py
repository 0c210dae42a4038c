"""How a case came out, and the rules that say so for a single measurement."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from circuit_claims.errors import ClaimsError, NotTested, Unavailable
from circuit_claims.spec.request import Edit, Measurement, Steer

TOP = 5
"""What the post means by "the predictions"."""


@dataclass(frozen=True)
class Outcome:
    """What `check` takes. A margin is positive, or zero, on the side where the rule holds."""

    holds: bool
    rule: str
    margin: float | None = None
    observed: str = ""
    marks: tuple[str, ...] = ()
    details: dict[str, Any] = field(default_factory=dict)
    evidence: tuple[Measurement, ...] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.holds, bool):
            raise TypeError(f"an outcome holds or not: got {self.holds!r}, not a bool")
        if self.margin is not None and not math.isfinite(self.margin):
            raise ClaimsError(f"the margin of {self.rule!r} is {self.margin}")

    def __bool__(self) -> bool:
        return self.holds

    def marked(self, **marks: bool) -> Self:
        return replace(self, marks=self.marks + tuple(name for name, applies in marks.items() if applies))

    def showing(self, **details: Any) -> Self:
        """With figures for the record and the report."""
        return replace(self, details=self.details | details)


def require(outcome: Outcome, otherwise: str) -> None:
    """A precondition: without it the case is not tested, since it could only pass vacuously."""
    if not outcome.holds:
        raise NotTested(f"{otherwise}: {outcome.observed}")


def exceeds(value: float, limit: float, rule: str, observed: str = "") -> Outcome:
    """Holds when `value` is strictly above `limit`."""
    observed = observed or f"{value:.4g} against {limit:.4g}"
    return Outcome(bool(value > limit), rule, float(f"{value - limit:.7g}"), observed)


def every(outcomes: Sequence[Outcome], labels: Sequence[str], rule: str) -> Outcome:
    """Holds when all do, and there is at least one. Its margin is the smallest of theirs."""
    failed = [f"{label}: {o.observed}" for label, o in zip(labels, outcomes, strict=True) if not o.holds]
    margins = [o.margin for o in outcomes if o.margin is not None]
    observed = "; ".join([f"{len(outcomes) - len(failed)}/{len(outcomes)}", *failed[:3]])
    observed += f"; and {len(failed) - 3} more" if len(failed) > 3 else ""
    return Outcome(bool(outcomes) and not failed, rule, min(margins, default=None), observed)


class Result:
    """A measurement, with the questions that claims ask of it."""

    def __init__(self, measurement: Measurement) -> None:
        self.measurement = measurement
        self.prediction = measurement.prediction

    def _outcome(self, holds: bool, rule: str, margin: float | None, observed: str = "") -> Outcome:
        observed = observed or describe_prediction(self.measurement)
        return Outcome(holds, rule, margin, observed, evidence=(self.measurement,))

    def _scored(self, answer: str, table: Any) -> float | None:
        if answer not in table:
            raise ClaimsError(f"{answer!r} was not scored: add it to the request's answers")
        return table[answer]  # type: ignore[no-any-return]

    def probability(self, answer: str) -> float:
        if (p := self._scored(answer, self.measurement.answers)) is None:
            raise Unavailable(f"the source does not give the probability of {answer}")
        return p

    def margin(self, answer: str) -> float | None:
        """The answer's smallest lead in log-probability, or None when that is unknown."""
        margin = self._scored(answer, self.measurement.margins)
        if self.prediction == answer:
            return self.measurement.lead
        # All its tokens may lead while the prediction runs on past it: Niger, in Nigeria.
        return margin if margin is None or margin <= 0 else None

    def predicts(self, *answers: str) -> Outcome:
        """The whole prediction is one of `answers`, with no tie along the way."""
        margins = [margin for answer in answers if (margin := self.margin(answer)) is not None]
        holds = self.prediction in answers and self.measurement.lead != 0
        return self._outcome(holds, f"the prediction is {' or '.join(answers)}", max(margins, default=None))

    def avoids(self, answer: str) -> Outcome:
        """The prediction is something else, and `answer` does not tie with it."""
        margin = self.margin(answer)
        holds = self.prediction != answer and margin != 0
        return self._outcome(holds, f"the prediction is not {answer}", margin and -margin)

    def omits(self, answer: str) -> Outcome:
        """None of the top five tokens, continued greedily, spells `answer`; nor does it tie with the fifth."""
        top, p = self.measurement.top_tokens[:TOP], self._scored(answer, self.measurement.answers)
        spelling = next((token for token in top if token.spells == answer), None)
        if len(top) < TOP and not spelling:
            raise Unavailable(f"the top {TOP} tokens were not recorded")
        fifth, p = top[-1].p, spelling.p if spelling else p
        margin = float(f"{math.log(fifth / p):.7g}") if fifth and p else None
        holds = not spelling and margin != 0
        rule = f"none of the top {TOP} tokens, continued greedily, spells {answer}"
        return self._outcome(holds, rule, None if holds and margin and margin < 0 else margin)

    def activations(self, name: str) -> tuple[float, ...]:
        if name in self.measurement.activations:
            return self.measurement.activations[name]
        if name in (watch.name for watch in self.measurement.watch):
            raise Unavailable(f"the source does not give the activations of {name}")
        raise ClaimsError(f"{name!r} was not watched: add it to the request's watch")

    def strength(self, name: str) -> float:
        """The summed absolute activation of watched features."""
        return sum(map(abs, self.activations(name)))

    def fires(self, name: str) -> Outcome:
        rule = f"the summed activation of {name} is above zero"
        return replace(
            exceeds(self.strength(name), 0, rule, self._listed(name)), evidence=(self.measurement,)
        )

    def silent(self, name: str) -> Outcome:
        strength = self.strength(name)
        holds = strength == 0 and bool(self.activations(name))
        rule = f"every feature of {name} is exactly zero"
        return self._outcome(holds, rule, float(f"{0 - strength:.7g}"), self._listed(name))

    def _listed(self, name: str) -> str:
        return "activations " + (", ".join(f"{a:.3g}" for a in self.activations(name)) or "of no features")


def describe_prediction(measurement: Measurement) -> str:
    tokens = [repr(t.text) + (f" {t.p:.3f}" if t.p is not None else "") for t in measurement.top_tokens[:3]]
    tie = ", tied" if measurement.lead == 0 else ""
    return f"predicts {measurement.prediction!r}{tie} (top: {', '.join(tokens)})"


def describe_edit(edit: Edit | Steer) -> str:
    if isinstance(edit, Steer):
        return f"add {edit.scale:g} x a mean difference to MLP {edit.layer}"
    features = " ".join(f"{layer}/{index}" for layer, index in edit.features)
    source = "clean" if edit.donor is None else f"that on {edit.donor!r}"
    value = f"{edit.value:g}" if edit.scale is None else f"{edit.scale:g} x {source}"
    return f"set {features} at position {edit.position} to {value}"
