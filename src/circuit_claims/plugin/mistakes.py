"""Mistakes that show only once every claim test has been collected. They stop the run before it measures."""

import shlex
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from circuit_claims.files import suggest
from circuit_claims.plugin.declaration import Declaration
from circuit_claims.plugin.planned import Planned
from circuit_claims.record.jobs import Job
from circuit_claims.spec.subject import KNOWN

Cases = dict[str, set[str]]
"""The ids of each claim's cases."""


def mistakes(jobs: list[Job], tests: Iterable[Planned], is_whole: Callable[[Job], bool]) -> Iterator[str]:
    """`is_whole` says whether all of a job's finding was collected."""
    cases: dict[Job, Cases] = {job: {} for job in jobs}
    declared: dict[tuple[Job, str], Declaration] = {}
    for planned in tests:
        claim, first = planned.claim, declared.setdefault((planned.job, planned.claim.id), planned.claim)
        if (claim.origin, claim.finding) != (first.origin, first.finding):
            yield f"{first.path.name} and {claim.path.name} give different claims the id {claim.id}: rename one"
        if planned.case_id in (seen := cases[planned.job].setdefault(claim.id, set())):
            yield f"two tests or cases are both called {planned.label}: rename one"
        seen.add(planned.case_id)
    replays = [job for job in jobs if job.stored]
    if replays and not any(cases[job] for job in replays):
        yield _missing_tests(replays)
    for job in jobs:
        if not job.stored:
            yield from _unknown_claims(job, cases[job]) if is_whole(job) else ()
            yield from _unknown_cases(job, cases[job])


def _unknown_claims(job: Job, cases: Cases) -> Iterator[str]:
    for claim in job.study.claims or ():
        if claim not in cases:
            yield f"study {job.study.name}: claims: {claim!r} is unknown, or needs a key that is missing"


def _unknown_cases(job: Job, cases: Cases) -> Iterator[str]:
    for kind in KNOWN:
        for label in job.subject.listed(kind, job.study.name):
            claim, bracket, case = label.removesuffix("]").partition("[")
            if bracket and claim in cases and case not in cases[claim]:
                yield f"subject {job.subject.name}: {kind}: {label!r} names no case: {suggest(case, cases[claim])}"


def _missing_tests(replays: list[Job]) -> str:
    runs = [job.stored for job in replays if job.stored]
    tests = {claim.test for run in runs for claim in run.claims}  # format 1 names none
    files = (file for run in runs for file in run.provenance.tests_sha256)
    names = shlex.join(dict.fromkeys(file for file in files if None in tests or Path(file).name in tests))
    return (
        f"the claims in {replays[0].options.subject[0]} were judged by {names}, so a replay needs that too: "
        f"pytest {names} --claims-subject={replays[0].options.subject[0]}"
    )
