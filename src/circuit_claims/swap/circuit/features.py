"""Between the heads and the answer: do the supernodes follow the heads, and does the effect go through them?"""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from circuit_claims import Edit, Lab, Outcome, Result, Untrusted, Watch, exceeds
from circuit_claims.swap.cases import MemberAndGroup
from circuit_claims.swap.circuit import heads
from circuit_claims.swap.circuit.question import Conditions, question
from circuit_claims.swap.circuit.stream import HALF
from circuit_claims.swap.rules import require_last_token

LEAST_CHANGE = 0.1
"""A supernode tells two groups apart if its activations on them differ by this share of their size."""
LEAST_EFFECT = 0.25
"""The heads' effect, below which a share of it says little."""


def _watched(lab: Lab, pair: MemberAndGroup, condition: str) -> Result:
    """`clean`; with the heads `patched`; or with that and both supernodes `held` at their clean values."""
    asked, chosen = question(lab), heads.chosen(lab).heads

    def conditions(each: MemberAndGroup) -> Conditions:
        patch = heads.patch(asked, chosen, each.other)
        features = lab.supernode(asked.group_of[each.member]) + lab.supernode(each.other)
        hold = [Edit(features=features, scale=1)] if features else []
        return {"clean": [], "patched": [patch], "held": [patch, *hold]}

    return asked.measure("features", asked.unseen, conditions, _watches(lab))(pair, condition)


def _on_donors(lab: Lab, group: str) -> list[Result]:
    asked = question(lab)
    groups = dict.fromkeys(pair.other for pair in asked.unseen)
    donors = [MemberAndGroup(donor, each) for each in groups for donor in asked.donors(each)]
    find = asked.measure("donors", donors, lambda _: {"clean": []}, _watches(lab))
    return [find(MemberAndGroup(donor, group), "clean") for donor in asked.donors(group)]


def _watches(lab: Lab) -> list[Watch]:
    return [Watch(name=group, features=lab.supernode(group)) for group in question(lab).study.groups]


def _progress(group: str, clean: Result, patched: Result, donors: Sequence[Result]) -> float:
    """How far along the line from its clean activations to the donors' mean a supernode has moved."""
    start, reached = clean.activations(group), patched.activations(group)
    end = [fmean(column) for column in zip(*(donor.activations(group) for donor in donors), strict=True)]
    distance = math.dist(start, end)
    if distance <= LEAST_CHANGE * max(math.hypot(*start), math.hypot(*end)):
        raise Untrusted(
            f"the {group} supernode is the same here as on the donors, so it has nothing to follow"
        )
    return sum((r - s) * (e - s) for s, r, e in zip(start, reached, end, strict=True)) / distance**2


def follow_heads(lab: Lab, pair: MemberAndGroup) -> Outcome:
    require_last_token(lab)
    heads.require_swapping(lab)
    clean, patched = _watched(lab, pair, "clean"), _watched(lab, pair, "patched")
    own, donors = question(lab).group_of[pair.member], _on_donors(lab, pair.other)
    own_moved, other_moved = (_progress(group, clean, patched, donors) for group in (own, pair.other))
    outcome = exceeds(
        min(own_moved, other_moved),
        HALF,
        "with the heads patched, both supernodes move over half of the way to their activations on the donors",
        f"{own} moves {own_moved:z.0%} of the way, and {pair.other} {other_moved:z.0%}",
        relative=True,
    )
    return replace(outcome, evidence=(patched.measurement,)).showing(
        own=round(own_moved, 4), other=round(other_moved, 4)
    )


def mediate(lab: Lab, pair: MemberAndGroup) -> Outcome:
    require_last_token(lab)
    heads.require_swapping(lab)
    asked, patched = question(lab), _watched(lab, pair, "patched")
    whole, around = asked.effect(pair, patched), asked.effect(pair, _watched(lab, pair, "held"))
    if whole < LEAST_EFFECT:
        raise Untrusted(f"the heads have an effect of only {whole:z.0%} here, too little to divide")
    through = 1 - around / whole
    outcome = exceeds(
        through,
        HALF,
        "holding both supernodes at their clean activations takes away over half of the heads' effect",
        f"it takes away {through:z.0%}: the effect falls from {whole:z.0%} to {around:z.0%}",
        relative=True,
    )
    return replace(outcome, evidence=(patched.measurement,)).showing(
        through=round(through, 4), around=round(1 - through, 4)
    )
