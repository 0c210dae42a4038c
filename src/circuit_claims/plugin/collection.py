"""Gives each claim test one pytest item for every job and case."""

import inspect
import re
import shlex
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, fields, replace
from functools import cache
from pathlib import Path
from typing import Any

import pytest

from circuit_claims.errors import ClaimsError
from circuit_claims.files import as_text, slug, suggest
from circuit_claims.lab.outcome import Outcome
from circuit_claims.plugin.declaration import Declaration, case_id, declared
from circuit_claims.plugin.shared import COLLECTED
from circuit_claims.record.jobs import Job, check_checkpoints, jobs
from circuit_claims.record.reading import read_record
from circuit_claims.record.schema import Run
from circuit_claims.spec.finding import findings, load_study
from circuit_claims.spec.options import Options
from circuit_claims.spec.study import Study
from circuit_claims.spec.subject import KNOWN, locate
from circuit_claims.views.words import printable

MAX_CASES = 100_000
"""Each is a pytest item, and takes 20 to 30 KB with its measurements. This many fit in 4 GB."""


@dataclass(eq=False, repr=False)
class Check:
    """The `check` of one job and case. It is a parameter, so that no other fixture of its name is in the way."""

    collection: "Collection"
    claim: Declaration
    job: Job
    case: object
    pytest_id: str

    def __call__(self, outcome: Outcome) -> None:
        self.collection.judge(outcome)


@dataclass
class Planned:
    """A collected claim test: where it belongs in the record."""

    claim: Declaration
    job: Job
    case: object
    case_id: str
    wording: str

    @property
    def label(self) -> str:
        return f"{self.claim.id}[{self.case_id}]"

    @property
    def member(self) -> str | None:
        member = getattr(self.case, "member", None)
        return None if member is None else str(member)


PLANNED = pytest.StashKey[Planned]()


def options_of(config: pytest.Config) -> Options:
    given = {f.name: getattr(config.option, f"claims_{f.name}", None) for f in fields(Options)}
    typed: dict[str, Any] = {name: tuple(v) if isinstance(v, list) else v for name, v in given.items() if v}
    return Options(**typed, beyond=not re.search(r"\bnot\s+beyond\b", config.option.markexpr))


def check_options(config: pytest.Config) -> None:
    options = options_of(config)
    try:
        studies: dict[str | None, Study] = {name: load_study(name) for name in options.study}
        check_checkpoints(jobs(options, studies or {None: Study(name="any")}))
    except ClaimsError as error:
        raise pytest.UsageError(printable(str(error))) from None


class Collection:
    judge: Callable[[Outcome], None]
    """The runner's."""

    def __init__(self, config: pytest.Config) -> None:
        self.config, self.options = config, options_of(config)
        self.jobs: list[Job] = []
        self.items: list[pytest.Item] = []
        """Of all claim tests, before any selection."""
        self.left_out: dict[Job, list[str]] = {}
        self.problem: str | None = None
        self._ours: set[Callable[..., object]] = set()
        self._load_study, self._read_record = cache(load_study), cache(read_record)
        self._folders: dict[Job, set[Path]] = {}
        """Those that hold the claims of a job's finding."""
        self._cases = 0
        self._made: dict[object, list[Job]] = {}

    @pytest.hookimpl(trylast=True)
    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        checks: list[Check] = []
        try:
            if (claim := declared(metafunc)) is None:
                return
            for job in () if self.problem else self._jobs(claim):
                checks += self._checks(claim, job)
        except ClaimsError as error:
            self.problem = self.problem or str(error)
        if "check" in metafunc.fixturenames:
            self._ours.add(metafunc.function)
            metafunc.parametrize("check", checks, ids=[check.pytest_id for check in checks])

    def _jobs(self, claim: Declaration) -> list[Job]:
        """On the command line's subjects, else on the one that the test names beside its own file."""
        options, studies = self.options, self._studies(claim)
        if claim.subject and not options.subject:
            options = replace(options, subject=(locate(str(claim.subject), claim.path.parent),))
        key = options, *((reference, study.name, study.finding) for reference, study in studies.items())
        if key not in self._made:
            known = {_identity(job): job for job in self.jobs}
            fresh = jobs(options, studies, self._read_record)
            self._made[key] = [known.get(_identity(job), job) for job in fresh]
            self.jobs += [job for job in fresh if _identity(job) not in known]
        return self._made[key]

    def _studies(self, claim: Declaration) -> dict[str | None, Study]:
        """The command line's, else the test's own, else its finding's, else one named after the test's module."""
        finding = findings().get(claim.finding or "")
        own = (
            locate(str(claim.study), claim.path.parent) if claim.study else finding and finding.default_study
        )
        if references := self.options.study or ([own] if own else []):
            studies = {reference: self._load_study(reference) for reference in references}
            return {ref: study for ref, study in studies.items() if claim.finding in (None, study.finding)}
        if claim.finding:
            return {}
        name = as_text(claim.path.stem)
        for lender in findings().values():  # a finding's fixtures need one of its studies, but not its name
            if lender.default_study and any(fixture.name in claim.fixtures for fixture in lender.fixtures):
                return {None: self._load_study(lender.default_study).varied(name=name, source=None)}
        return {None: Study(name=name)}

    def _checks(self, claim: Declaration, job: Job) -> list[Check]:
        if job.stored and not _replays(claim, job, job.stored):
            return []
        if claim.origin != "user" and claim.finding:
            self._folders.setdefault(job, set()).add(claim.path.parent)
        stored = job.stored and job.stored.claim(claim.id)
        cases = claim.cases(job) if stored or _applies(claim, job) else []
        self._cases += len(cases)
        if self._cases > MAX_CASES:
            raise ClaimsError(
                f"study {job.study.name}: {claim.id} has {len(cases):,} cases, which takes the run over its limit "
                f"of {MAX_CASES:,}. Run fewer studies or subjects at a time, or list fewer claims in the study: "
                'for many groups, claims = ["baseline", "swap-rate"] tries every swap in a single case'
            )
        if not cases and claim.origin == "source":
            self.left_out.setdefault(job, []).append(claim.id)
        prefix = f"{job.subject.name}{'(replayed)' if job.stored else ''}-{job.study.name}"
        # xdist reads whatever follows an @ as the test's group.
        ids = (case_id((prefix, case)).replace("@", " at ") for case in cases)
        return [Check(self, claim, job, case, id) for case, id in zip(cases, ids, strict=True)]

    def plan(self, items: list[pytest.Item]) -> list[pytest.Item]:
        """Sees all of a test's items, and drops pytest's stand-in for a claim that has no cases."""
        kept = []
        for item in items:
            if not (isinstance(item, pytest.Function) and item.function in self._ours):
                kept.append(item)
            elif isinstance(check := item.callspec.params["check"], Check):
                self._plan(item, check)
                kept.append(item)
        return kept

    def _plan(self, item: pytest.Function, check: Check) -> None:
        # The item's id is that of the test's own parameters, then ours. Escaping leaves hyphens as they are.
        our_parts = check.pytest_id.count("-") + 1
        own_id = "-".join(item.callspec.id.split("-")[:-our_parts])
        wording = " ".join((inspect.getdoc(item.function) or "").split("\n\n")[0].split())
        item.stash[PLANNED] = Planned(
            check.claim, check.job, check.case, case_id((check.case, own_id)) or "all", wording
        )
        item.add_marker("gpu")
        if check.claim.origin == "control":
            item.add_marker("beyond")
        if self.config.pluginmanager.has_plugin("xdist"):
            item.add_marker(pytest.mark.xdist_group(slug(check.job.subject.name)))
        self.items.append(item)

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None]:
        yield
        try:
            self.problem = self.problem or next(self._mistakes(), None)
            if not (self.problem or self.config.option.collectonly or hasattr(self.config, "workerinput")):
                check_checkpoints(self.jobs)
        except ClaimsError as error:
            self.problem = str(error)
        if self.problem:
            raise pytest.UsageError(printable(self.problem))
        subjects = list(dict.fromkeys(job.subject.name for job in self.jobs))
        order = {job: (subjects.index(job.subject.name), i) for i, job in enumerate(self.jobs)}
        items.sort(key=lambda item: order[item.stash[PLANNED].job] if PLANNED in item.stash else (-1, 0))

    def pytest_report_collectionfinish(self) -> list[str]:
        tested = {item.stash[PLANNED].job.study.name for item in self.items}
        asked = [self._load_study(reference).name for reference in self.options.study if not self.problem]
        return [
            printable(f"no claim test applies to the study {name}") for name in asked if name not in tested
        ]

    def _mistakes(self) -> Iterator[str]:
        cases: dict[Job, dict[str, set[str]]] = {job: {} for job in self.jobs}
        for item in self.items:
            planned = item.stash[PLANNED]
            if planned.case_id in (seen := cases[planned.job].setdefault(planned.claim.id, set())):
                yield f"two tests or cases are both called {planned.label}: rename one"
            seen.add(planned.case_id)
        replays = [job for job in self.jobs if job.stored]
        if replays and not any(cases[job] for job in replays):
            yield missing_tests(replays)
        for job, claims in cases.items():
            if not job.stored:
                yield from self._unknown_names(job, claims)

    def _unknown_names(self, job: Job, cases: dict[str, set[str]]) -> Iterator[str]:
        if job in self._folders and not self.narrowed(job):
            for claim in job.study.claims or ():
                if claim not in cases:
                    yield f"study {job.study.name}: claims: {claim!r} is unknown, or needs a key that is missing"
        for kind in KNOWN:
            for label in job.subject.listed(kind, job.study.name):
                claim, bracket, case = label.removesuffix("]").partition("[")
                if bracket and claim in cases and case not in cases[claim]:
                    yield f"subject {job.subject.name}: {kind}: {label!r} names no case: {suggest(case, cases[claim])}"

    def narrowed(self, job: Job) -> bool:
        """Whether some files of its finding were left out. A finding's claim tests share a folder."""
        siblings = {path for folder in self._folders.get(job, ()) for path in folder.glob("test_*.py")}
        return any(b"claim" in path.read_bytes() for path in siblings - self.config.stash[COLLECTED])


def _identity(job: Job) -> object:
    return job.options, job.study.name, job.study.finding, job.subject.name, id(job.stored)


def _applies(claim: Declaration, job: Job) -> bool:
    asked = job.study.claims
    if claim.origin in ("source", "control") and asked is not None and claim.id not in asked:
        return False
    if claim.origin == "setup" and asked == ():
        return False  # with no claim to test, a sound set-up must not pass for a result
    return claim.needs is None or bool(claim.needs(job))


def _replays(claim: Declaration, job: Job, run: Run) -> bool:
    """Whether this test is the one that judged a stored claim, and not just another of the same id."""
    if stored := run.claim(claim.id):
        return stored.finding == claim.finding and bool(
            claim.finding or stored.test in (None, claim.path.name)
        )
    # A complete run has all of its finding's claims: one that was cut out of it must not go unnoticed.
    complete = job.record is not None and job.record.status == "complete"
    of_the_finding = any(each.origin == "source" and each.finding == claim.finding for each in run.claims)
    return (
        complete
        and of_the_finding
        and claim.origin == "source"
        and claim.id not in run.left_out
        and bool(claim.finding)
    )


def missing_tests(replays: list[Job]) -> str:
    runs = [job.stored for job in replays if job.stored]
    tests = {claim.test for run in runs for claim in run.claims}  # format 1 names none
    files = (file for run in runs for file in run.provenance.tests_sha256)
    names = shlex.join(dict.fromkeys(file for file in files if None in tests or Path(file).name in tests))
    return (
        f"the claims in {replays[0].options.subject[0]} were judged by {names}, so a replay needs that too: "
        f"pytest {names} --claims-subject={replays[0].options.subject[0]}"
    )
