"""Runs claim tests, sends each one's case to the recorder, and gives pytest the outcome that follows from it."""

from collections.abc import Generator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import pytest

from circuit_claims.errors import ClaimsError, NotTested, Refuted
from circuit_claims.lab.engines import Engines
from circuit_claims.lab.evidence import Evidence
from circuit_claims.lab.features import PROMOTES
from circuit_claims.lab.lab import Lab
from circuit_claims.lab.outcome import Outcome
from circuit_claims.lab.rounding import measured_with
from circuit_claims.plugin.collection import Collection
from circuit_claims.plugin.declaration import NO_CASES
from circuit_claims.plugin.failures import explain
from circuit_claims.plugin.judging import Attempt, precision_of, private, reconciled
from circuit_claims.plugin.planned import PLANNED, Planned
from circuit_claims.plugin.planning import planned_runs
from circuit_claims.plugin.recorder import Plan, Recorder, Update
from circuit_claims.plugin.resuming import Resuming
from circuit_claims.plugin.shared import STATUS, UPDATE
from circuit_claims.plugin.status import TOLD, status
from circuit_claims.record import verdicts
from circuit_claims.record.jobs import Job
from circuit_claims.record.schema import Case, Run
from circuit_claims.spec.request import Measurement
from circuit_claims.views.words import outcome as outcome_of
from circuit_claims.views.words import printable


class _Counts(NamedTuple):
    """How much of a lab's log the recorder has."""

    measurements: int = 0
    derived: int = 0
    promoted: int = 0


class _CaseKey(NamedTuple):
    study: str
    subject: str | None
    claim: str
    case: str


class Runner:
    def __init__(self, collection: Collection) -> None:
        self.collection, self.config = collection, collection.config
        collection.judge = self.check
        self.snapshots: dict[Path, str] = {}
        """Taken since the last update. The recorder writes them, if the whole run passes."""
        worker: str | None = getattr(self.config, "workerinput", {}).get("workerid")
        self._is_worker = worker is not None
        self._engines = Engines(
            int("0" + "".join(filter(str.isdigit, worker or ""))), bool(collection.options.model)
        )
        capture, terminal = map(self.config.pluginmanager.get_plugin, ("capturemanager", "terminalreporter"))
        if capture and terminal and terminal.isatty:
            self._engines.visibly = capture.global_and_fixture_disabled
        self._labs: dict[Job, Lab] = {}
        self._runs: dict[int, Run] = {}
        self._resuming = Resuming(self.config)
        self._plan_sent = False
        self._sent: dict[Job, _Counts] = {}
        self._told: set[tuple[Job, str]] = set()
        self._opened: set[tuple[Job, str]] = set()
        """The claims of which a case has been reported."""
        self._stored: dict[tuple[Job, str, str], Case] = {}
        self._judged: dict[_CaseKey, Case] = {}
        self._item: pytest.Item | None = None
        """The claim test whose fixtures or body are running."""
        self._attempt = Attempt()

    def lab(self, job: Job) -> Lab:
        if job not in self._labs:
            self._labs[job] = job.lab(self._engines)
        return self._labs[job]

    @pytest.hookimpl(tryfirst=True)  # before a worker tells xdist's controller which tests it has
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        option = session.config.option
        will_stop = session.testsfailed and not option.continue_on_collection_errors
        if option.collectonly or will_stop or self.collection.problem:
            return
        self._runs = planned_runs(self.collection, session.items)
        self._resuming.leave_out_finished(self.collection.jobs, self._runs, session.items)
        for job in self.collection.jobs:
            for claim in job.stored.claims if job.stored else ():
                self._stored |= {(job, claim.id, case.id): case for case in claim.cases}
        if self._runs and not self._is_worker:
            Recorder.of(self.config).apply(Update(plan=self._plan()))
            self._plan_sent = True

    def pytest_sessionfinish(self) -> None:
        if (
            self._engines.has_checkpoints
        ):  # a long sweep's report is then drawn in the room that the model took
            self._labs.clear()
            self._engines.free()

    def _plan(self) -> Plan:
        resuming = self._resuming
        return Plan(
            runs=self._runs, selected=resuming.selected, reused=resuming.reused, changed=resuming.changed
        )

    def check(self, outcome: Outcome) -> None:
        if self._item is None:
            raise ClaimsError("check() belongs in the body of a claim test")
        planned = self._item.stash[PLANNED]
        try:
            self._attempt.check(outcome, planned, self.lab(planned.job))
        except (ClaimsError, NotTested) as ending:
            self._note(ending)  # even if the test catches it
            raise
        if not outcome.holds:
            raise Refuted(explain(self._item, outcome))

    def _note(self, ending: ClaimsError | NotTested) -> None:
        if isinstance(ending, NotTested):
            self._attempt.untested = ending.with_traceback(None)
        else:
            self._attempt.error = str(ending)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None]:
        if not (planned := item.stash.get(PLANNED, None)):
            return (yield)
        self._attempt = Attempt()
        self._move_on_to(planned.job)
        self.lab(planned.job).evidence = Evidence()
        if (yield from self._phase(item)):
            pytest.skip("its report is rewritten")

    def _move_on_to(self, job: Job) -> None:
        """A checkpoint's lab is let go after its last test, with all that it remembers."""
        for done in [each for each in self._labs if each is not job and self._resuming.has_run(each)]:
            del self._labs[done]
            self._sent.pop(done, None)
        self._resuming.begin(job)

    @pytest.hookimpl(tryfirst=True, specname="pytest_runtest_setup")
    def pytest_skip_what_cannot_run(self, item: pytest.Item) -> None:
        planned = item.stash.get(PLANNED, None)
        if planned and (stored := self._stored_case(planned)) and not stored.ran:
            pytest.skip(f"not run in the record that is replayed: {printable(stored.why or '')}")
        if planned and planned.case is NO_CASES:
            raise NotTested("its `each` gave no cases")

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        if PLANNED not in item.stash:
            return (yield)
        yield from self._phase(item)

    def _phase(self, item: pytest.Item) -> Generator[None, None, bool]:
        """Whether it ended in one of our exceptions. These need no traceback, which is slow to make."""
        self._item = item
        try:
            with measured_with(precision_of(self.lab(item.stash[PLANNED].job))):
                yield
        except (ClaimsError, NotTested) as ending:
            self._note(ending)
        except Refuted:
            if self._attempt.outcome is None or self._attempt.outcome.holds:
                raise  # not from check()
        else:
            return False
        finally:
            self._item = None
        return True

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        planned, attempt = item.stash.get(PLANNED, None), self._attempt
        raised = call.excinfo.value if call.excinfo else None
        if not planned or (report.passed and call.when != "call"):
            return report
        if self._item is item:  # a subtest has ended, and the test goes on
            if not report.passed and not isinstance(raised, Refuted):
                attempt.error = attempt.error or "one of its subtests failed, or was skipped"
            return report
        # A fixture that ends the test with one of our exceptions is reported as a skip: see the setup hook.
        our_skip = call.when == "setup" and attempt.has_ended
        skipped = isinstance(raised, pytest.skip.Exception)
        crashed = (raised is not None and not skipped) or (report.failed and not attempt.error)
        if crashed:
            attempt.error = f"the test ended in {type(raised).__name__ if raised else 'a failure'}"
        elif skipped and not our_skip:
            attempt.skipped = f"skipped: {raised}"
        elif not attempt.has_ended:
            attempt.error = "the test ended without calling check(), so it showed nothing"
        case = self._case(planned)
        self._send(report, planned, case)
        if not (crashed or attempt.skipped):
            self._settle(report, item, case)
        return report

    def _stored_case(self, planned: Planned) -> Case | None:
        return self._stored.get((planned.job, planned.claim.id, planned.case_id))

    def _case(self, planned: Planned) -> Case:
        try:
            case = self._attempt.case(planned)
            if planned.job.stored and case.ran:
                case = reconciled(case, self._stored_case(planned), planned.job.stored, planned)
        except ClaimsError as error:
            self._attempt = Attempt(error=str(error))
            case = self._attempt.case(planned)
        self._judged[
            _CaseKey(planned.job.study.name, planned.job.subject.name, planned.claim.id, case.id)
        ] = case
        return case

    def _settle(self, report: pytest.TestReport, item: pytest.Item, case: Case) -> None:
        """A test fails exactly when its case fails the run. Any other refutation is an xfail."""
        planned, attempt = item.stash[PLANNED], self._attempt
        vars(report).pop("wasxfail", None)
        if attempt.error:  # a subject that cannot load says so once
            report.outcome, report.longrepr = "failed", printable(attempt.error)
            if (planned.job, attempt.error) in self._told:
                setattr(report, STATUS, tuple(TOLD))
            self._told.add((planned.job, attempt.error))
            return
        if difference := self._failing_difference(planned, case):
            report.outcome, report.longrepr = "failed", explain(item, attempt.outcome, case, difference)
        elif case.holds:
            report.outcome, report.longrepr = "passed", None
        elif case.holds is None:
            line, reason = (item.location[1] or 0) + 1, printable(f"{outcome_of(case)}: {case.why}")
            report.outcome, report.longrepr = "skipped", (str(item.path), line, reason)
        else:
            report.outcome, report.longrepr = "skipped", None
            report.wasxfail = printable(f"refuted: {case.observed}")
        claim = planned.job, planned.claim.id
        setattr(report, STATUS, tuple(status(self.config, case, report.failed, claim not in self._opened)))
        self._opened.add(claim)

    def _failing_difference(self, planned: Planned, case: Case) -> verdicts.Difference | None:
        job = planned.job
        in_base = self._judged.get(_CaseKey(job.study.name, job.base, planned.claim.id, case.id))
        if job.base and in_base is None and self._is_worker and planned.claim.origin != "setup":
            return None  # another worker has the base run, so only the record can tell
        run = self._runs[self.collection.jobs.index(job)]
        claim = run.claim(planned.claim.id)
        is_base = any((each.study, each.base) == (run.study, run.subject) for each in self._runs.values())
        found = claim and verdicts.difference(run, claim, case, in_base, job.options.strict, is_base)
        return found if found and found.fails else None

    def _send(self, report: pytest.TestReport, planned: Planned, case: Case) -> None:
        lab, error = self.lab(planned.job), self._attempt.error
        sent, promoted = self._sent.get(planned.job, _Counts()), lab.derived.get(PROMOTES, {})
        now = _Counts(len(lab.measurements), len(lab.derived), sum(1 + len(t) for t in promoted.values()))
        self._sent[planned.job] = now
        grown = {PROMOTES: promoted} if now.promoted > sent.promoted else {}
        update = Update.model_construct(
            plan=None if self._plan_sent else self._plan(),
            job=self.collection.jobs.index(planned.job),
            claim=planned.claim.id,
            case=case,
            error=private(error) if error else None,
            measurements=lab.measurements[sent.measurements :],
            printed=_printed(lab, lab.measurements[sent.measurements :]),
            derived=dict(islice(lab.derived.items(), sent.derived, None)) | grown,
            setup=lab.setup if now != sent else {},
            snapshots=self.snapshots,
            conditions=self._resuming.conditions(planned.job),
        )
        self._plan_sent, self.snapshots = True, {}
        if self._is_worker:
            setattr(report, UPDATE, update.model_dump_json())
        else:
            Recorder.of(self.config).apply(update)


def _printed(lab: Lab, measurements: list[Measurement]) -> list[Measurement]:
    """The author's counterparts of these. If their file is bad, the claim that needs it says so."""
    if lab.replayed or not lab.subject.compare_with:
        return []
    try:
        return list(filter(None, map(lab.authors.counterpart, measurements)))
    except ClaimsError:
        return []
