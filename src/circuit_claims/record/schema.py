"""The record of a run: everything that was measured and judged. Every view derives from it."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, JsonValue, ValidationError

from circuit_claims.errors import ClaimsError
from circuit_claims.files import explained, read_text, sha256
from circuit_claims.spec.request import Measurement
from circuit_claims.spec.subject import Known, Subject
from circuit_claims.swap.study import Study

FORMAT = 1
NOT_RUN = "not run"
Verdict = Literal["holds", "refuted", "not-tested"]
Origin = Literal["post", "ours", "setup", "user"]


class _Part(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, defer_build=True)


class Case(_Part):
    id: str
    member: str | None
    holds: bool | None
    margin: float | None
    rule: str | None = None
    observed: str | None = None
    why: str | None = None
    """Why it was not tested."""
    ran: bool = True
    """False if it was deselected, cut short or ended in an error. Its claim then never holds."""
    marks: list[Literal["seen", "confounded", "implied", "absent"]] = []
    """`absent`: not tested because the source lacks it, or it was not asked for."""
    known: Known | None = None
    """How the subject file lists it."""
    details: dict[str, JsonValue] = {}


class Claim(_Part):
    id: str
    verdict: Verdict
    origin: Origin
    """The post's claim, one of our controls, a check of the set-up, or a user's own."""
    wording: str
    cases: list[Case]

    def judged(self) -> Verdict:
        if any(case.holds is False for case in self.cases):
            return "refuted"
        complete = all(case.ran for case in self.cases)
        return "holds" if complete and any(case.holds for case in self.cases) else "not-tested"


class Provenance(_Part):
    time: str
    command: str
    """Repeats this run."""
    versions: dict[str, str]
    commit: str | None = None
    dirty: bool | None = None
    circuit_tracer_build: str | None = None
    study_sha256: str
    subject_sha256: str
    tests_sha256: dict[str, str]
    seed: int
    attention: str = "frozen, unless a measurement says otherwise"
    engine: str | None = None
    device: str | None = None
    dtype: str | None = None
    threads: int | None = None
    model: dict[str, JsonValue] | None = None
    tokenizer: dict[str, JsonValue] | None = None
    transcoders: dict[str, JsonValue] | None = None
    prompt_tokens: dict[str, list[int]] = {}
    answer_tokens: dict[str, list[list[int]]] = {}
    replay_of: dict[str, JsonValue] | None = None
    """For a replay, its source: the digest and provenance of a record, or the credit of published figures."""


class Run(_Part):
    study: str
    subject: str
    replayed: bool
    error: str | None = None
    provenance: Provenance
    resolved_study: Study
    resolved_subject: Subject
    claims: list[Claim]
    derived: dict[str, JsonValue] = {}
    """Results that needed the weights but are not measurements, such as draws of random features."""
    measurements: list[Measurement]

    def claim(self, id: str) -> Claim | None:
        return next((claim for claim in self.claims if claim.id == id), None)


class Record(_Part):
    format: Literal[1]
    status: Literal["complete", "partial", "error"]
    runs: list[Run]

    def dumps(self) -> str:
        return self.model_dump_json(exclude_defaults=True) + "\n"

    def digest(self) -> str:
        """The SHA-256 of record.json as written, whatever has since happened to its spacing."""
        return sha256(self.dumps())


def schema() -> dict[str, Any]:
    return {"$schema": "https://json-schema.org/draft/2020-12/schema"} | Record.model_json_schema()


def read_record(path: Path, verify: bool = True) -> Record:
    """Reads record.json, or the one in a run's folder. With `verify`, verdicts must follow from cases."""
    path = path / "record.json" if path.is_dir() else path
    text = read_text(path)
    with explained(path):
        try:
            record = Record.model_validate_json(text)
        except ValidationError:
            data = json.loads(text)
            version = data.get("format") if isinstance(data, dict) else None
            if isinstance(version, int) and version > FORMAT:
                raise ClaimsError(
                    f"{path}: record format {version} is newer than format {FORMAT}, "
                    "which this release reads: upgrade circuit-claims"
                ) from None
            raise
    for run, claim in _claims(record) if verify else ():
        if claim.verdict != claim.judged():
            raise ClaimsError(
                f"{path}: {claim.id} on {run.subject} is stored as {claim.verdict}, but its cases make it "
                f"{claim.judged()}: the record was altered"
            )
    return record


def _claims(record: Record) -> Iterable[tuple[Run, Claim]]:
    return ((run, claim) for run in record.runs for claim in run.claims)
