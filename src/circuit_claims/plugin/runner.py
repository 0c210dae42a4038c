"""Runs claim tests: turns how each one ended into a case of the record, and into pytest's outcome."""

from collections.abc import Generator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pytest

from circuit_claims.errors import ClaimsError, NotTested, Refuted, Unavailable
from circuit_claims.lab.lab import Bench, Lab
from circuit_claims.lab.outcome import Outcome, describe_edit, describe_prediction
from circuit_claims.lab.published import Published
from circuit_claims.plugin import REPEAT, UPDATE
from circuit_claims.plugin.collection import PLANNED, Collection, Planned
from circuit_claims.plugin.recorder import Recorder, Update
from circuit_claims.record.jobs import Job
from circuit_claims.record.provenance import command
from circuit_claims.record.schema import Case, Run
from circuit_claims.spec.subject import shareable
from circuit_claims.swap.controls.fit import misfit
from circuit_claims.views.words import OUTCOMES, printable

_OUTCOME = pytest.StashKey[Outcome]()
_ENDING = pytest.StashKey[BaseException]()


@dataclass(eq=False)
class Runner:
    collection: Collection
    _labs: dict[Job, Lab] = field(default_factory=dict)
    _sent: dict[Job, int] = field(default_factory=dict)
    _told: set[tuple[Job | None, str]] = field(default_factory=set)
    _stored: dict[Job, dict[tuple[str, str], Case]] = field(default_factory=dict)
    _plan: tuple[dict[int, Run], bool] | None = None

    def __post_init__(self) -> None:
        self._worker = getattr(self.collection.config, "workerinput", None)
        self._bench = Bench(int("0" + "".join(filter(str.isdigit, (self._worker or {}).get("workerid", "")))))
        plugins = self.collection.config.pluginmanager
        capture, terminal = plugins.get_plugin("capturemanager"), plugins.get_plugin("terminalreporter")
        if capture and terminal and terminal.isatty:
            self._bench.visibly = capture.global_and_fixture_disabled

    def lab(self, job: Job) -> Lab:
        return self._labs.setdefault(job, Lab(job, self._bench))

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        if session.config.option.collectonly or session.testsfailed or self.collection.problem:
            return
        self._plan = self.collection.runs(session.items)
        if self._plan[0] and not self._worker:
            Recorder.of(session.config).apply(Update(plan=self._plan[0], narrowed=self._plan[1]))
            self._plan = None

    def check(self, item: pytest.Item, outcome: Outcome) -> None:
        if not isinstance(outcome, Outcome):
            raise ClaimsError(f"check() takes an Outcome, such as result.predicts(...), and got {outcome!r}")
        if _OUTCOME in item.stash:
            raise ClaimsError("a claim test ends in one check(): combine outcomes with every()")
        planned = item.stash[PLANNED]
        reads_features = planned.claim != "baseline" and planned.origin != "setup"
        if not outcome.holds and reads_features and (why := misfit(self.lab(planned.job))):
            raise NotTested(why)
        item.stash[_OUTCOME] = outcome
        if not outcome.holds:
            raise Refuted(_explain(item, planned, outcome))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None]:
        yield from self._phase(item, last=False)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        yield from self._phase(item, last=True)

    def _phase(self, item: pytest.Item, last: bool) -> Generator[None]:
        planned = item.stash.get(PLANNED, None)
        ending: BaseException | None = None
        try:
            yield
        except (ClaimsError, NotTested, Refuted) as ours:
            if "claim_case" not in getattr(item, "fixturenames", ()):
                raise
            ending = ours
        if planned and (last or ending):
            ending = self._reconciled(item, planned, ending)
        if ending is None:
            return
        item.stash[_ENDING] = ending
        status = planned and _status(planned)
        if isinstance(ending, Refuted):
            item.repr_failure = lambda *_, **__: str(ending)  # type: ignore[method-assign]
            raise ending
        if isinstance(ending, Unavailable) or (
            isinstance(ending, NotTested) and status in ("untestable", "unstable")
        ):
            pytest.skip(f"not tested: {ending}")
        if isinstance(ending, NotTested):
            pytest.fail(
                f"not tested, and the subject does not list it as untestable: {ending}", pytrace=False
            )
        pytest.fail(printable(str(ending)), pytrace=False)

    def _reconciled(self, item: pytest.Item, planned: Planned, ending: BaseException | None) -> Any:
        """How the test ended, once that is held against its check, the subject file and a replayed record."""
        outcome = item.stash.get(_OUTCOME, None)
        if isinstance(ending, ClaimsError):
            return ending
        if outcome is None and not isinstance(ending, NotTested):
            return ClaimsError("the test ended without calling check(), so it showed nothing")
        if outcome is not None and not outcome.holds:
            ending = Refuted(_explain(item, planned, outcome))  # even if the test caught it
        holds = None if isinstance(ending, NotTested) else ending is None
        job = planned.job
        if job.stored and job not in self._stored:
            self._stored[job] = {(claim.id, c.id): c for claim in job.stored.claims for c in claim.cases}
        stored = self._stored.get(job, {}).get((planned.claim, planned.case))
        if job.stored and (stored is None or (stored.ran and stored.holds != holds)):
            was = OUTCOMES[stored.holds] if stored else "nothing"
            return ClaimsError(
                f"{planned.label}: the record says {was}, but its measurements say {OUTCOMES[holds]}"
            )
        return ending

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, Any, Any]:
        report = yield
        if call.when == "teardown" or (call.when == "setup" and report.passed):
            return report
        ending, planned = item.stash.get(_ENDING, None), item.stash.get(PLANNED, None)
        if isinstance(ending, ClaimsError):  # a subject that cannot load says so once
            told = getattr(item, "callspec").params["claim_case"][0], str(ending)  # noqa: B009
            setattr(report, REPEAT, told in self._told)
            self._told.add(told)
        if planned:
            case = _case(item, planned, ending or (call.excinfo and call.excinfo.value))
            if case.holds and case.known == "untestable":
                report.outcome, report.longrepr = (
                    "failed",
                    f"{planned.label} is listed as untestable, but holds",
                )
            self._send(report, planned, case, ending if isinstance(ending, ClaimsError) else None)
        return report

    def _send(self, report: pytest.TestReport, planned: Planned, case: Case, error: Exception | None) -> None:
        job, lab = planned.job, self.lab(planned.job)
        fresh = lab.measurements[self._sent.get(job, 0) :]
        self._sent[job] = len(lab.measurements)
        setup = lab.setup if fresh else {}
        if fresh and isinstance(lab.replay, Published):
            setup = {"replay_of": lab.replay.figures.source}
        plan, narrowed = self._plan or ({}, False)
        self._plan = None
        update = Update.model_construct(
            plan=plan,
            narrowed=narrowed,
            job=self.collection.jobs.index(job),
            claim=planned.claim,
            case=case,
            error=_private(str(error)) if error else None,
            failed=report.failed and not case.ran,
            measurements=fresh,
            derived=dict(lab.derived),
            setup=setup,
        )
        if self._worker:
            setattr(report, UPDATE, update.model_dump_json())
        else:
            Recorder.of(self.collection.config).apply(update)


def _status(planned: Planned) -> Any:
    known = planned.job.subject.known(planned.job.study.name, planned.label)
    return known and known[0]


def _case(item: pytest.Item, planned: Planned, ending: BaseException | None) -> Case:
    member = planned.spec.member
    seen = ["seen"] if member in planned.job.subject.seen else []
    fields: dict[str, Any] = {"id": planned.case, "member": member, "known": _status(planned), "marks": seen}
    if ending is None or isinstance(ending, Refuted):
        o = item.stash[_OUTCOME]
        fields |= {"rule": o.rule, "observed": o.observed, "marks": [*seen, *o.marks], "details": o.details}
        return Case(holds=o.holds, margin=o.margin, **fields)
    fields["marks"] = seen + ["absent"] * isinstance(ending, Unavailable)
    ours = isinstance(ending, NotTested | ClaimsError)
    why = _private(str(ending)) if ours else f"the test ended in {type(ending).__name__}"
    return Case(holds=None, margin=None, why=why, ran=isinstance(ending, NotTested), **fields)


def _private(message: str) -> str:
    return message.replace(f"{Path.home()}/", "~/")


def _explain(item: pytest.Item, planned: Planned, outcome: Outcome) -> str:
    lines = [f"refuted: {planned.label} on {planned.job.subject.name}", f"  claim:    {planned.wording}"]
    for measurement in outcome.evidence:
        lines.append(f"  prompt:   {measurement.prompt!r}")
        lines += [f"  edit:     {describe_edit(edit)}" for edit in measurement.edits]
        if outcome.observed != (predicted := describe_prediction(measurement)):
            lines.append(f"  model:    {predicted}")
    margin = "" if outcome.margin is None else f"; margin {outcome.margin:.3g}"
    own = [shareable(str(item.path))] if planned.origin == "user" else []
    words = [
        getattr(item, "originalname", ""),
        *(planned.case.replace("-", " ").split() if planned.spec.id else []),
    ]
    keyword = " and ".join(
        w for w in words if w.isascii() and w.isidentifier() and w not in ("and", "or", "not")
    )
    rerun = command(planned.job.options, ["-k", keyword], own)
    return "\n".join(
        [
            *lines,
            f"  required: {outcome.rule}",
            f"  seen:     {outcome.observed}{margin}",
            f"  rerun:    {rerun}",
        ]
    )
