"""What pytest itself prints of a claim test. Its own words would mislead: a refuted claim has cases that "pass"."""

from typing import NamedTuple

import pytest

from circuit_claims.record.schema import Case
from circuit_claims.views import words


class Status(NamedTuple):
    """As `pytest_report_teststatus` gives it."""

    category: str
    letter: str
    word: str


TOLD = Status("not tested", "", "NOT TESTED")
"""For an error that has been shown already. It still fails the run."""


def status(config: pytest.Config, case: Case, fails: bool, opens_claim: bool) -> Status:
    """A run shows a dot for each claim, not each case. -v and -r bring back pytest's own sections."""
    category = "held" if case.holds else words.outcome(case)
    asked = set(config.option.reportchars)
    if fails:
        category = "failed" if config.option.verbose > 0 else f"unexpectedly {category}"
    elif case.holds is None and asked & set("saA"):
        category = "skipped"
    elif case.holds is False and asked & set("xaA"):
        category = "xfailed"
    elif case.holds and asked & set("pPA"):
        category = "passed"
    return Status(category, "." if opens_claim else "", "FAILED" if fails else words.outcome(case).upper())
