"""A collected claim test, and where it belongs in the record."""

from dataclasses import dataclass

import pytest

from circuit_claims.plugin.declaration import Declaration
from circuit_claims.record.jobs import Job


@dataclass
class Planned:
    claim: Declaration
    job: Job
    case: object
    case_id: str
    wording: str
    notes: str | None

    @property
    def label(self) -> str:
        return f"{self.claim.id}[{self.case_id}]"

    @property
    def member(self) -> str | None:
        member = getattr(self.case, "member", None)
        return None if member is None else str(member)


PLANNED = pytest.StashKey[Planned]()
