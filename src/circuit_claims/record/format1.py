"""Format 1, which release 0.1 wrote, and its migration.

Its hashes are of pydantic's dump, so they depend on these fields, their order and their defaults. Change none.
"""

import json
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, JsonValue

from circuit_claims.files import sha256
from circuit_claims.lab.drift import thresholds_name, within_rounding
from circuit_claims.record.schema import FORMAT

_Features = list[tuple[int, int]]
_Position = int | tuple[int | None, int | None]
_Listed = dict[str, dict[str, str]]


class _Part(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, defer_build=True)

    def dumps(self) -> str:
        return self.model_dump_json(exclude_defaults=True)


class _Edit(_Part):
    features: _Features
    position: _Position = -1
    value: float | None = None
    scale: float | None = None
    donor: str | None = None
    donor_position: _Position | None = None


class _Steer(_Part):
    layer: int
    toward: list[str]
    away: list[str]
    scale: float = 1.0
    norm: float | None = None


class _Watch(_Part):
    name: str
    features: _Features
    position: _Position = -1


class _Token(_Part):
    id: int | None
    text: str
    p: float | None
    spells: str | None = None


class _Measurement(_Part):
    member: str | None = None
    condition: str = "custom"
    prompt: str
    edits: list[_Edit | _Steer] = []
    attention: str = "frozen"
    watch: list[_Watch] = []
    prediction: str
    lead: float | None
    top_tokens: list[_Token]
    answers: dict[str, float | None]
    margins: dict[str, float | None]
    activations: dict[str, list[float]]


class _Group(_Part):
    answer: str
    members: list[str]
    discovery: list[str] = []
    held_out: list[str] = []
    neighbours: list[str] = []
    development: bool = False
    representation: float | None = None


class _Scales(_Part):
    negate: float = -2.0
    inject: float = 2.0


class _Attribute(_Part):
    template: str
    answers: dict[str, list[str]]


class _Variation(_Part):
    examples: dict[str, str]
    links: list[str]
    separators: list[str]


class _Outsider(_Part):
    answer: str
    discovery: list[str]


class _Study(_Part):
    name: str
    template: str
    groups: dict[str, _Group]
    source: str | None = None
    claims: list[str] | None = None
    fallback: list[str] = []
    headline: str | None = None
    scales: _Scales = _Scales()
    donors: dict[str, str] = {}
    choose_donors: bool = False
    templates: dict[str, str] = {}
    attributes: dict[str, _Attribute] = {}
    variation: _Variation | None = None
    contrasts: list[str] = []
    outsiders: dict[str, _Outsider] = {}
    representation: str | None = None


class _Subject(_Part):
    supernodes: dict[str, _Features] = {}
    seen: list[str] = []
    donors: dict[str, str] = {}
    name: str
    note: str | None = None
    model: str
    transcoders: str | None = None
    features_of: str | None = None
    dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    read: str = "whole"
    figures: str | None = None
    compare_with: str | None = None
    base: str | None = None
    studies: dict[str, JsonValue] = {}
    refuted: _Listed = {}
    unstable: _Listed = {}
    untestable: _Listed = {}


class _Case(_Part):
    id: str
    member: str | None
    holds: bool | None
    margin: float | None
    rule: str | None = None
    observed: str | None = None
    why: str | None = None
    ran: bool = True
    marks: list[str] = []
    known: str | None = None
    details: dict[str, JsonValue] = {}


class _Claim(_Part):
    id: str
    verdict: str
    origin: Literal["post", "ours", "setup", "user"]
    wording: str
    cases: list[_Case]


class _Provenance(_Part):
    time: str
    command: str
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


class _Run(_Part):
    study: str
    subject: str
    replayed: bool
    error: str | None = None
    provenance: _Provenance
    resolved_study: _Study
    resolved_subject: _Subject
    claims: list[_Claim]
    derived: dict[str, Any] = {}
    measurements: list[_Measurement]


class Record1(_Part):
    format: Literal[1]
    status: Literal["complete", "partial", "error"]
    runs: list[_Run]

    def digest(self) -> str:
        return sha256(self.dumps() + "\n")

    def hashes(self) -> list[tuple[str, str]]:
        """Of each run's study and subject."""
        return [
            (sha256(run.resolved_study.dumps()), sha256(run.resolved_subject.dumps())) for run in self.runs
        ]

    def migrated(self) -> dict[str, Any]:
        """In today's shape, with the verdicts and the status that it was given."""
        return {"format": FORMAT, "status": self.status, "runs": [_migrated(run, self) for run in self.runs]}


_ORIGINS = {"post": "source", "ours": "control"}
_POSTS_CLAIMS = [
    "baseline",
    "fires",
    "selective",
    "negation-breaks",
    "negation-fallback",
    "negation-spares",
    "headline",
    "swap",
    "swap-erases",
    "negation-beats-zeroing",
    "rare-groups-fail",
]
_RULES_IN_LOG_PROBABILITY = ("the prediction is", "none of the top", "the margin of")


def _migrated(run: _Run, record: Record1) -> dict[str, Any]:
    study, subject = run.resolved_study, run.resolved_subject
    new = run.model_dump(exclude_defaults=True, exclude={"resolved_study"})
    table = study.model_dump(mode="json", exclude_defaults=True) | {"finding": "swap"}
    new["resolved_study"] = table | {"verbatim": json.dumps(table, ensure_ascii=False)}
    if any(claim.origin == "post" for claim in run.claims):
        new["source"] = study.source
        if study.claims is not None:
            new["left_out"] = [claim for claim in _POSTS_CLAIMS if claim not in study.claims]
    bases = (other for other in record.runs if other.resolved_subject.model == subject.base)
    new["base"] = next(
        (other.subject for other in bases if run.subject.startswith(f"{other.subject}+")), None
    )

    # Format 1 had one status for the whole record, and did not always say why.
    if record.status == "error" and not any(each.error for each in record.runs):
        new["error"] = "a case ended in an error"
    if record.status == "partial" and all(
        c.ran for r in record.runs for claim in r.claims for c in claim.cases
    ):
        new["incomplete"] = "the run was narrowed to some test files, or cut short"

    for claim in new["claims"]:
        claim["finding"] = None if claim["origin"] == "user" else "swap"
        claim["origin"] = _ORIGINS.get(claim["origin"], claim["origin"])
        for case in claim["cases"]:
            in_log_probability = case.get("rule", "").startswith(_RULES_IN_LOG_PROBABILITY)
            if in_log_probability and within_rounding(case["margin"], subject.dtype):
                case["marks"] = [*case.get("marks", ()), "close"]

    for group, thresholds in run.derived.get("thresholds", {}).items():
        for prompt in run.provenance.prompt_tokens:
            new["derived"][thresholds_name(prompt, subject.supernodes[group])] = thresholds
    return new
