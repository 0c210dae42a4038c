"""A run's features as the report lists them: where to read about each, and the tokens that it promotes."""

from typing import NamedTuple

from circuit_claims.lab.features import PROMOTES, label
from circuit_claims.record.schema import Run
from circuit_claims.spec.hosted import hosted_as
from circuit_claims.views.words import printable


class Listed(NamedTuple):
    name: str
    link: str | None
    promotes: list[str]


def by_supernode(run: Run) -> dict[str, list[Listed]]:
    """Features that are in no supernode, but whose tokens were recorded, come last."""
    hosted = hosted_as(run.resolved_subject.transcoders or "")
    recorded = promoted if isinstance(promoted := run.derived.get(PROMOTES), dict) else {}

    def listed(name: str, link: str | None = None) -> Listed:
        tokens = found if isinstance(found := recorded.get(name), list) else []
        return Listed(name, link, [printable(str(token)).replace(" ", "\N{OPEN BOX}") for token in tokens])

    groups = {
        group: [
            listed(label((layer, index)), hosted.page(layer, index) if hosted else None)
            for layer, index in features
        ]
        for group, features in run.resolved_subject.supernodes.items()
    }
    grouped = {feature.name for features in groups.values() for feature in features}
    others = [listed(name) for name in recorded if name not in grouped]
    return groups | ({"(in no supernode)": others} if others else {})
