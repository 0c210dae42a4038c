"""What a test has drawn on. It goes with a remembered result to every test that receives that result."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import TYPE_CHECKING, Any, TypeVar

from circuit_claims.spec.request import Edit, Feature, Measurement, Setting

if TYPE_CHECKING:
    from circuit_claims.lab.sweep import Sweep

H = TypeVar("H", bound=Hashable)


@dataclass(eq=False)
class Evidence:
    asked: list[Measurement] = field(default_factory=list)
    """What `run`, `measure` and `generate` returned."""
    swept: "list[Sweep]" = field(default_factory=list)
    read: list[Setting] = field(default_factory=list)
    """What was picked out of a batch, or inspected."""
    shared: "set[Evidence]" = field(default_factory=set)
    """That of each remembered result that was received. These no longer change."""
    _gathered: dict[object, frozenset[Any]] = field(default_factory=dict)

    def gather(self, facts: "Callable[[Evidence], Iterable[H]]") -> frozenset[H]:
        """The facts of this and of all that it shares. Those are worked out once, however many tests ask."""
        for each in self.shared:
            if facts not in each._gathered:
                each._gathered[facts] = each.gather(facts)
        return frozenset(facts(self)).union(*(each._gathered[facts] for each in self.shared))

    def settings(self) -> Iterator[Setting]:
        return chain(self.asked, self.read)


def edited_features(evidence: Evidence) -> Iterator[Feature]:
    grids = [sweep.grid for sweep in evidence.swept]
    for edit in chain(*(each.edits for each in evidence.settings()), *(grid.edits for grid in grids)):
        yield from edit.features if isinstance(edit, Edit) else ()
    for grid in grids:
        yield from chain.from_iterable(grid.groups() if grid.features else ())


def edits_acted(evidence: Evidence) -> Iterator[tuple[bool, bool]]:
    """For each edited run or sweep that was asked for: whether any of its edits changed something, and whether all did."""
    for each in evidence.asked:
        if each.edits:
            yield len(each.idle_edits) < len(each.edits), not each.idle_edits
    for sweep in evidence.swept:
        never = sweep.idle_edits.all((0, 1, 2, 3))  # that some of its runs change nothing is a result
        yield not never.all(), not never.any()
