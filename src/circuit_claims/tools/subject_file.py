"""Writes subject files: a new one for `discover`, and the known failures of an old one for `accept`."""

import os
from pathlib import Path
from typing import Any

import tomlkit

from circuit_claims.errors import ClaimsError
from circuit_claims.files import explained, read_text, write
from circuit_claims.record.schema import Case, Record
from circuit_claims.spec.subject import Subject


def write_subject(subject: Subject, path: Path) -> None:
    def relative(reference: str) -> str:
        if not Path(reference).is_absolute():
            return reference
        nearby = Path(os.path.relpath(reference, path.resolve().parent)).as_posix()
        return nearby if nearby.startswith(".") else f"./{nearby}"

    write(path, tomlkit.dumps(subject.located(relative).model_dump(mode="json", exclude_defaults=True)))


def _listing(case: Case) -> tuple[str, str] | None:
    if case.holds is False:
        return "refuted", case.observed or "refuted"
    return ("untestable", case.why or "not tested") if case.holds is None else None


def accept(record: Record, subject: Subject, path: Path) -> list[str]:
    """Makes the file agree with the record, and says what changed. Comments and `unstable` cases stay."""
    runs = [run for run in record.runs if run.subject == subject.name]
    if not runs:
        raise ClaimsError(f"the record has no run of the subject {subject.name}")
    with explained(path):
        document: Any = tomlkit.parse(read_text(path))
    changes = []
    for run in runs:
        if dict(run.resolved_subject.supernodes) != dict(subject.for_study(run.resolved_study).supernodes):
            raise ClaimsError(f"{path}: supernodes: they differ from the record's: run `verify` again")
        findings = [claim for claim in run.claims if claim.origin != "setup"]  # a broken set-up needs mending
        for label, case in ((f"{claim.id}[{c.id}]", c) for claim in findings for c in claim.cases):
            was, now = subject.known(run.study, label), _listing(case)
            if not case.ran or "absent" in case.marks or (was and was[0]) in ("unstable", now and now[0]):
                continue
            if was:
                del document[was[0]][run.study][label]
            if now:
                tables = document.setdefault(now[0], tomlkit.table(is_super_table=True))
                tables.setdefault(run.study, tomlkit.table())[label] = now[1]
            changes.append(f"{run.study}: {label}: {now[0] if now else 'holds'}")
    write(path, tomlkit.dumps(document))
    return changes
