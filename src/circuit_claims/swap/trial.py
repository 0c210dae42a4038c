"""A member under one of the post's conditions: what the claim tests receive."""

from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

from circuit_claims.errors import NotTested
from circuit_claims.lab.lab import Lab
from circuit_claims.lab.outcome import Outcome, Result, exceeds
from circuit_claims.swap.protocol import NEURON_RATIO


class Side(NamedTuple):
    """A group, as a claim speaks of it."""

    name: str
    answer: str


def side(lab: Lab, group: str) -> Side:
    return Side(group, lab.study.groups[group].answer)


class Trial(Result):
    def __init__(self, result: Result, own: Side, injected: Side | None = None) -> None:
        super().__init__(result.measurement)
        self.own, self._injected = own, injected

    @property
    def injected(self) -> Side:
        if self._injected is None:
            raise AttributeError("only a swap has an injected group")
        return self._injected

    def is_right(self) -> Outcome:
        return self.predicts(self.own.answer)


def trial(lab: Lab, member: str, condition: str = "baseline", group: str | None = None) -> Trial:
    """`condition` is baseline, negate, swap or zero-swap; `group` is the one negated or injected."""
    own = lab.once("members", lambda: lab.study.members)[member]
    kind = condition if condition != "negate" else "negate-own" if group == own else "negate-other"
    # A small study's conditions go through the model together; a large one pays only for those it uses.
    kinds = () if lab.protocol.few else (kind,)
    batch = lab.batch(f"post:{kinds}", lambda: lab.protocol.conditions(*kinds))
    result = batch[member, f"{condition}:{group}" if group else condition]
    return Trial(result, side(lab, own), side(lab, group) if group and "swap" in condition else None)


def typical_strength(lab: Lab, group: str) -> float:
    """A supernode's mean summed activation on its own members. Zero means that it is dead."""
    return fmean(trial(lab, member).strength(group) for member in lab.study.groups[group].members)


def is_alive(lab: Lab, group: str) -> Outcome:
    rule = f"the {group} supernode fires on at least one of its own members"
    return exceeds(
        typical_strength(lab, group), 0, rule, f"mean {typical_strength(lab, group):.3g} on its own"
    )


def selective(lab: Lab, result: Result, group: str) -> Outcome:
    """Whether `group`'s supernode stays off in `result`. A dead one is off everywhere, and is not selective."""
    if not (alive := is_alive(lab, group)):
        return replace(alive, observed="the supernode is dead")
    if lab.subject.transcoders:
        return result.silent(group)
    ratio = result.strength(group) / typical_strength(lab, group)
    rule = f"(neurons: a different rule) {group} is below {NEURON_RATIO:g} of its mean strength on its own"
    return exceeds(NEURON_RATIO, ratio, rule, f"ratio {ratio:.3f}")


def becomes(clean: Result, edited: Result, *targets: str) -> Outcome:
    """Whether an edit brought about a target answer, which the clean prompt must not already give."""
    ties = any(clean.measurement.margins.get(target) == 0 for target in targets)
    if clean.prediction in targets or ties:
        raise NotTested(f"the clean prompt already gives, or ties with, {' or '.join(targets)}")
    return edited.predicts(*targets)


def known_margin(result: Result, answer: str) -> float:
    if (margin := result.margin(answer)) is None:
        raise NotTested(f"the margin of {answer} is unknown")
    return margin
