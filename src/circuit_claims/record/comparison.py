"""Holds a later record against an earlier one: which runs pair up, and whether they can be compared at all."""

from collections.abc import Iterator
from dataclasses import dataclass

from circuit_claims.files import explained
from circuit_claims.record import verdicts
from circuit_claims.record.schema import Record, Run
from circuit_claims.record.verdicts import Difference
from circuit_claims.spec.finding import parse_study


@dataclass(frozen=True)
class Pairing:
    """Either run is None if its record has no counterpart of the other."""

    before: Run | None
    after: Run | None
    differences: list[Difference]
    obstacle: str | None
    """Why the two cannot be compared."""


@dataclass(frozen=True)
class Comparison:
    pairings: list[Pairing]
    obstacle: str | None
    exit_code: int


def compare(first: Record, later: Record, strict: bool = False) -> Comparison:
    pairings = []
    for before, after in _pairs(first, later):
        obstacle = _obstacle(before, after) if before and after else None
        found = [] if obstacle else list(verdicts.differences_between(before, after, strict))
        pairings.append(Pairing(before, after, found, obstacle))
    obstacle = None
    if not any(pairing.before and pairing.after for pairing in pairings):
        obstacle, pairings = "they have no study in common", []
    elif "error" in (first.status, later.status):
        obstacle = f"the {'later' if later.status == 'error' else 'first'} run ended in an error"
    code = verdicts.exit_code(later, found=(each for pairing in pairings for each in pairing.differences))
    blocked = obstacle or any(pairing.obstacle for pairing in pairings)
    return Comparison(pairings, obstacle, verdicts.DIFFERS if blocked else code)


def _pairs(first: Record, later: Record) -> Iterator[tuple[Run | None, Run | None]]:
    """Runs of one study pair up by subject. A new subject is held against its base, or the one it replaces."""
    for study in dict.fromkeys(run.study for run in first.runs + later.runs):
        befores, afters = (
            {r.subject: r for r in record.runs if r.study == study} for record in (first, later)
        )
        gone = [run for subject, run in befores.items() if subject not in afters]
        stand_in = gone.pop() if gone and afters.keys() - befores.keys() else None
        for subject, after in afters.items():
            candidates = befores.get(subject), stand_in, befores.get(after.base or ""), *befores.values()
            yield next(filter(None, candidates), None), after
        yield from ((run, None) for run in gone)


def _obstacle(before: Run, after: Run) -> str | None:
    with explained(f"the study {before.study}"):
        earlier, later = parse_study(before.resolved_study), parse_study(after.resolved_study)
    if keys := earlier.conflicts(later) if type(earlier) is type(later) else ["finding"]:
        return f"both studies are called {before.study}, but they differ in {', '.join(keys)}"
    tested = [
        {(claim.id, case.id) for claim in run.claims for case in claim.cases if case.holds is not None}
        for run in (before, after)
    ]
    return "no case was tested in both" if tested[1] and tested[0].isdisjoint(tested[1]) else None
