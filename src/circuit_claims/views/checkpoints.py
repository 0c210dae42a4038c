"""Where each claim broke, in a sweep of checkpoints. They are taken in the order in which they were given."""

from typing import NamedTuple

from circuit_claims.record import verdicts
from circuit_claims.record.schema import Record, Run
from circuit_claims.views import words


class Break(NamedTuple):
    run: Run
    """The first checkpoint with a regression in the claim."""
    cases: list[str]
    mended: Run | None
    """The checkpoint from which on there is none again."""


def name(run: Run) -> str:
    """A checkpoint's subject is its base's name, a plus, and its weights."""
    return run.subject.removeprefix(f"{run.base}+")


def ran_whole(claim: str, runs: list[Run]) -> bool:
    """Only then does finding no regression in these runs mean that there is none."""
    found = [run.claim(claim) for run in runs]
    return all(each and all(case.ran for case in each.cases) for each in found)


def breaks(record: Record, study: str) -> dict[str, Break]:
    """By claim. Empty if nothing broke, or the study had no checkpoints."""
    sweep = [run for run in record.runs if run.study == study and run.base]
    regressed: dict[str, dict[str, list[str]]] = {}
    for each in verdicts.differences(record) if sweep else ():
        if each.run.study == study and each.change == "regression":
            regressed.setdefault(each.claim, {}).setdefault(each.run.subject, []).append(each.case)
    found = {}
    for claim, cases in regressed.items():
        broken = [i for i, run in enumerate(sweep) if run.subject in cases]
        first, after = sweep[broken[0]], sweep[broken[-1] + 1 :]
        mended = after[0] if after and ran_whole(claim, after) else None
        found[claim] = Break(first, cases[first.subject], mended)
    return found


def describe(claim: str, broke: Break) -> str:
    mended = f"; no regression from {name(broke.mended)} on" if broke.mended else ""
    return f"broke at {name(broke.run)} [{words.tally(broke.run.claim(claim), broke.run)}]{mended}"
