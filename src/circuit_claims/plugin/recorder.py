"""Gathers results, from this process or from xdist's workers, and writes the record and its views."""

from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest
from pydantic import BaseModel

from circuit_claims.errors import ClaimsError
from circuit_claims.record.schema import Case, Record, Run
from circuit_claims.record.store import rescue, reserve, save
from circuit_claims.spec.request import Measurement
from circuit_claims.views import terminal


class Update(BaseModel):
    """One finished case, and what was measured since the last. A process's first also brings the plan."""

    plan: dict[int, Run] = {}
    narrowed: bool = False
    job: int = 0
    claim: str = ""
    case: Case | None = None
    error: str | None = None
    failed: bool = False
    measurements: list[Measurement] = []
    derived: dict[str, Any] = {}
    setup: dict[str, Any] = {}


class Recorder:
    def __init__(self, config: pytest.Config) -> None:
        out = config.option.claims_out
        self.start = config.invocation_params.dir
        try:
            self.folder = reserve(self.start / Path(out).expanduser() if out else None, self.start)
        except ClaimsError as error:
            raise pytest.UsageError(f"{error}: choose another --out") from None
        self.runs: dict[int, Run] = {}
        self._places: dict[tuple[int, str, str], tuple[list[Case], int]] = {}
        self._narrowed = self._failed = False
        self._summary: list[str] = []

    @classmethod
    def of(cls, config: pytest.Config) -> "Recorder":
        if not config.pluginmanager.has_plugin(__name__):
            config.pluginmanager.register(cls(config), __name__)
        return config.pluginmanager.get_plugin(__name__)  # type: ignore[return-value]

    def apply(self, update: Update) -> None:
        if update.plan and not self.runs:
            self.runs, self._narrowed = update.plan, update.narrowed
            for job, run in self.runs.items():
                for claim in run.claims:
                    self._places |= {
                        (job, claim.id, c.id): (claim.cases, i) for i, c in enumerate(claim.cases)
                    }
        if update.case:
            run = self.runs[update.job]
            cases, index = self._places[update.job, update.claim, update.case.id]
            cases[index] = update.case
            run.error = run.error or update.error
            run.measurements += update.measurements
            run.derived |= update.derived
            run.provenance = (
                run.provenance.model_copy(update=update.setup) if update.setup else run.provenance
            )
            self._failed |= update.failed

    def record(self, interrupted: bool) -> Record:
        claims = [claim for run in self.runs.values() for claim in run.claims]
        for claim in claims:
            claim.verdict = claim.judged()
        unrun = any(not case.ran for claim in claims for case in claim.cases)
        status: Any = "partial" if unrun or self._narrowed or interrupted else "complete"
        return Record(format=1, status="error" if self._failed else status, runs=list(self.runs.values()))

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        record = self.record(interrupted=exitstatus == pytest.ExitCode.INTERRUPTED)
        try:
            path = save(record, self.folder)
            shown = path.relative_to(self.start) if path.is_relative_to(self.start) else path
            self._summary = [*terminal.summary(record), "", f"{record.status} record: {shown}"]
            self._summary.append(f"report: {shown.with_name('report.html')}")
        except ClaimsError as error:
            self._summary = [f"error: {error}", rescue(record)]
            session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> Generator[None]:
        yield  # the table comes last, below pytest's own summaries
        terminalreporter.section("claims")
        for line in self._summary:
            terminalreporter.line(line)
