"""The record of a run: everything that was measured and judged. Every view derives from it."""

import json
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, JsonValue, PrivateAttr

from circuit_claims.files import sha256
from circuit_claims.spec.charts import Chart
from circuit_claims.spec.request import Measurement
from circuit_claims.spec.subject import Known, Subject

FORMAT = 2
Verdict = Literal["holds", "refuted", "not-tested"]
Status = Literal["complete", "partial", "error"]
Origin = Literal["source", "control", "user", "setup"]
"""The source's own claim, a control that was added to it, a claim of the user's, or a check of the set-up."""
Mark = Literal[
    "seen", "confounded", "implied", "close", "no-edit", "inconclusive", "untrusted", "absent", "taken"
]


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
    marks: list[Mark] = []
    untested: list[str] = []
    """Parts of the case that could not be tested."""
    known: Known | None = None
    """How the subject file lists it."""
    was: Verdict | None = None
    """In a replay, how its source judged it, under a rule that has changed since."""
    details: dict[str, JsonValue] = {}
    charts: list[Chart] = []


class Claim(_Part):
    id: str
    verdict: Verdict
    origin: Origin
    wording: str
    finding: str | None = None
    test: str | None = None
    """The name of the file that holds its test."""
    was: Verdict | None = None
    """In a replay, its source's verdict, if a rule has changed since."""
    cases: list[Case]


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
    source: str | None = None
    """The publication whose claims were tested."""
    base: str | None = None
    """Under --model, the subject of the run that this one is held against."""
    error: str | None = None
    incomplete: str | None = None
    """Why claims may be missing, beyond the cases that did not run."""
    left_out: list[str] = []
    """Claims of the source that the study does not ask for, or lacks the keys for."""
    departures: list[str] = []
    """In what the study differs from the built-in one of the same source."""
    caveats: list[str] = []
    """What the study says must go with every verdict on this subject."""
    provenance: Provenance
    resolved_study: dict[str, JsonValue]
    resolved_subject: Subject
    claims: list[Claim]
    derived: dict[str, JsonValue] = {}
    """Results that needed the weights but are not measurements, such as reconstruction errors."""
    measurements: list[Measurement]
    printed: list[Measurement] = []
    """What the subject's `compare_with` file gives for the same prompts and edits."""

    def claim(self, id: str) -> Claim | None:
        return next((claim for claim in self.claims if claim.id == id), None)


class Record(_Part):
    format: Literal[2]
    status: Status
    runs: list[Run]
    _digest: str | None = PrivateAttr(None)

    def base_of(self, run: Run) -> Run | None:
        return next((r for r in self.runs if (r.study, r.subject) == (run.study, run.base)), None)

    def dumps(self) -> str:
        return canonical(self.model_dump_json(exclude_defaults=True))

    def digest(self) -> str:
        """That of the file that it was read from or written to, whatever the code has become since."""
        return self._digest or sha256(self.dumps())

    def stored_as(self, digest: str) -> "Record":
        self._digest = digest
        return self


def parse(text: str) -> Any:
    """JSON, in which 2.0 and 2 are one number: tools disagree on how to write it."""

    def number(literal: str) -> float:
        return int(value) if (value := float(literal)).is_integer() and abs(value) < 2**53 else value

    return json.loads(text, parse_float=number)


def serialise(data: object) -> str:
    """The one way in which format 2 is written and hashed: sorted keys, no spaces, a final newline."""
    return json.dumps(data, sort_keys=True, separators=(",", ":"), ensure_ascii=False) + "\n"


def canonical(text: str) -> str:
    return serialise(parse(text))


def schema() -> dict[str, Any]:
    return {"$schema": "https://json-schema.org/draft/2020-12/schema"} | Record.model_json_schema()
