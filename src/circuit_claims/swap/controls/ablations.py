"""The swap with one thing changed: the doses, a feature, the donor, or the attention mode."""

from collections.abc import Mapping
from itertools import pairwise

from circuit_claims.lab.lab import Batch, Lab
from circuit_claims.lab.outcome import Outcome, Result, every, exceeds
from circuit_claims.spec.request import Request
from circuit_claims.swap.protocol import Edits
from circuit_claims.swap.trial import Side, known_margin


def doses(lab: Lab) -> tuple[list[float], list[float]]:
    """Scales of the own supernode, where 1 is no edit; and of the other, where 0 is no edit."""
    negate, inject = lab.study.scales.negate, lab.study.scales.inject
    return [1.0, 0.0, negate / 2, negate, negate * 2], [0.0, inject / 2, inject, inject * 1.5, inject * 2]


def _batch(lab: Lab) -> Batch:
    def build() -> list[Request]:
        p, requests = lab.protocol, []
        negations, injections = doses(lab)
        for member, other in lab.study.pairs:
            own = lab.study.members[member]
            edits: dict[str, Edits] = {}
            for negate in negations:
                for inject in injections:
                    injection = p.injection(other, inject) if inject else ()
                    edits[f"dose:{other}:{negate:g}:{inject:g}"] = p.negation(own, negate) + injection
            for gone in lab.supernode(own) + lab.supernode(other):
                mine, theirs = ([f for f in lab.supernode(group) if f != gone] for group in (own, other))
                label = f"without:{other}:{gone[0]}/{gone[1]}"
                edits[label] = p.negation(own, of=mine) + p.injection(other, of=theirs)
            for donor in lab.study.groups[other].members:
                edits[f"donor:{other}:{donor}"] = p.negation(own) + p.injection(other, donor=donor)
            requests += [p.request(member, label, each, other) for label, each in edits.items()]
            requests.append(p.request(member, f"free:{other}", p.swap(own, other), other, attention="free"))
        return requests

    return lab.batch("ablations", build)


def rises_with_dose(lab: Lab, member: str, other: Side) -> Outcome:
    negations, injections = doses(lab)
    grid = [[_batch(lab)[member, f"dose:{other.name}:{n:g}:{i:g}"] for i in injections] for n in negations]
    margins = [
        known_margin(result, other.answer) for result in grid[negations.index(lab.study.scales.negate)][:3]
    ]
    steps = [exceeds(after, before, "") for before, after in pairwise(margins)]
    rule = f"the margin of {other.answer} rises from no injection to half the dose, and again to the whole"
    return every(steps, ["half", "whole"], rule).showing(
        negate=negations,
        inject=injections,
        swapped=[[result.predicts(other.answer).holds for result in row] for row in grid],
    )


def inject_alone(lab: Lab, member: str, other: Side) -> Result:
    return _batch(lab)[member, f"dose:{other.name}:1:{lab.study.scales.inject:g}"]


def leave_one_out(lab: Lab, member: str, other: Side) -> Mapping[str, Result]:
    return _batch(lab).under(member, f"without:{other.name}:")


def every_donor(lab: Lab, member: str, other: Side) -> Mapping[str, Result]:
    return _batch(lab).under(member, f"donor:{other.name}:")


def free_attention(lab: Lab, member: str, other: Side) -> Result:
    return _batch(lab)[member, f"free:{other.name}"]
