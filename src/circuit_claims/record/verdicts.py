"""The one place that decides a claim's verdict, a record's status and the exit code.

All are pure functions of records. The plugin, every view and `compare` call them, so that no two can disagree.
"""

from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from circuit_claims.record.schema import Case, Claim, Origin, Record, Run, Status, Verdict
from circuit_claims.spec.subject import Known

AGREES, DIFFERS, NOTHING_TESTED = 0, 1, 5
"""The exit codes. The last is also pytest's, for a run in which no test was collected."""
LISTED: dict[Verdict, Known] = {
    "refuted": "refuted",
    "inconclusive": "inconclusive",
    "not-tested": "untestable",
}
"""The table of a subject file in which a case of each verdict is listed."""

Change = Literal["unexpected", "regression", "other"]
"""Not as the subject file lists it; worse than in the base run; or different from that in some other way."""


class Difference(NamedTuple):
    run: Run
    claim: str
    case: str
    change: Change
    expected: Verdict | None
    found: Verdict | None
    """Either is None for a case that its run does not have."""
    fails: bool


def verdict(claim: Claim, base: Claim | None = None) -> Verdict:
    """`base` is the same claim in the run that this one is held against."""
    if any(case.holds is False for case in claim.cases):
        return "refuted"
    if any(not case.ran or "untrusted" in case.marks for case in claim.cases):
        return "not-tested"
    found = {case.verdict for case in claim.cases}
    if "inconclusive" in found:
        return "inconclusive"
    if "holds" not in found:
        return "not-judged" if "not-judged" in found else "not-tested"
    refuted_in_base = {case.id: case for case in base.cases if case.holds is False} if base else {}
    hides = any(_hides_a_failure(case, refuted_in_base.get(case.id)) for case in claim.cases)
    return "not-tested" if hides else "holds"


def _hides_a_failure(case: Case, refuted_in_base: Case | None) -> bool:
    """A failure that was measured does not go away because less can now be tested."""
    if refuted_in_base is None and case.known != "refuted":
        return False
    untested_before = set(refuted_in_base.untested) if refuted_in_base else set()
    return case.holds is None or not untested_before.issuperset(case.untested)


def verdicts(record: Record) -> Iterator[tuple[Run, Claim, Verdict]]:
    for run in record.runs:
        base = record.base_of(run)
        yield from (
            (run, claim, verdict(claim, base.claim(claim.id) if base else None)) for claim in run.claims
        )


def status(record: Record) -> Status:
    if any(run.error for run in record.runs):
        return "error"
    unrun = any(not case.ran for run in record.runs for claim in run.claims for case in claim.cases)
    return "partial" if unrun or any(run.incomplete for run in record.runs) else "complete"


def listed_as(case: Case) -> Verdict:
    """What the subject file expects of a case. It expects one that it does not list to hold."""
    if (
        case.known == "unstable"
        or not case.ran
        or not {"absent", "taken", "not-judged"}.isdisjoint(case.marks)
    ):
        return case.verdict
    if (case.known, case.verdict) == ("untestable", "inconclusive"):  # where files of release 0.3 list it
        return case.verdict
    return next((verdict for verdict, table in LISTED.items() if table == case.known), "holds")


def change_from(before: Case | None, after: Case | None) -> Change | None:
    """A regression: the case held and now does not, or it is refuted and was not."""
    was, now = (case.verdict if case else "not-tested" for case in (before, after))
    if was == now or now == "not-judged":
        return None
    return "regression" if was == "holds" or now == "refuted" else "other"


def fails(origin: Origin, change: Change, *, strict: bool, is_base: bool = False) -> bool:
    """Controls inform. Of a run that checkpoints are held against, only the set-up has to be right."""
    if strict or (origin == "setup" and change != "other"):
        return True
    return origin != "control" and change != "other" and not is_base


def differences(record: Record, strict: bool = False, only: Run | None = None) -> Iterator[Difference]:
    """Between each case that ran and what is expected of it: the base run's outcome, or else its listing."""
    bases = {(run.study, run.base) for run in record.runs}
    for run in [only] if only else record.runs:
        base, is_base = record.base_of(run), (run.study, run.subject) in bases
        for claim in run.claims:
            earlier = _cases(base, claim.id)
            for case in claim.cases:
                yield from filter(None, [difference(run, claim, case, earlier.get(case.id), strict, is_base)])


def difference(
    run: Run, claim: Claim, case: Case, in_base: Case | None, strict: bool, is_base: bool
) -> Difference | None:
    expected: Verdict | None
    change: Change | None
    found = case.verdict
    if run.base and claim.origin != "setup":
        expected, change = in_base.verdict if in_base else None, change_from(in_base, case)
    else:
        expected = listed_as(case)
        change = "unexpected" if expected != found else None
    if not (change and case.ran):
        return None
    failing = fails(claim.origin, change, strict=strict, is_base=is_base)
    return Difference(run, claim.id, case.id, change, expected, found, failing)


def differences_between(before: Run | None, after: Run | None, strict: bool = False) -> Iterator[Difference]:
    """For runs of two records. Here a case that is missing from the later one counts too."""
    runs = [run for run in (before, after) if run]
    origins = {claim.id: claim.origin for run in runs for claim in run.claims}
    for claim, origin in origins.items():
        earlier, later = _cases(before, claim), _cases(after, claim)
        for case in earlier | later:
            was, now = earlier.get(case), later.get(case)
            if origin == "setup" and not (now and now.holds is False):
                continue  # which set-up checks run depends on the options, not on the model
            if change := change_from(was, now):
                expected, found = (each.verdict if each else None for each in (was, now))
                yield Difference(
                    runs[-1], claim, case, change, expected, found, fails(origin, change, strict=strict)
                )


def _cases(run: Run | None, claim: str) -> dict[str, Case]:
    found = run.claim(claim) if run else None
    return {case.id: case for case in found.cases} if found else {}


def tested_something(record: Record) -> bool:
    """Checks of the set-up count only in a run that was narrowed to them."""
    ran = [
        (claim.origin, case)
        for run in record.runs
        for claim in run.claims
        for case in claim.cases
        if case.ran
    ]
    cases = [case for origin, case in ran if origin != "setup"] or [case for _, case in ran]
    return any(case.verdict not in ("not-tested", "not-judged") or "taken" in case.marks for case in cases)


def exit_code(record: Record, strict: bool = False, found: Iterable[Difference] | None = None) -> int:
    """`found` are its differences from an earlier record, if it is held against one."""
    found = differences(record, strict) if found is None else found
    if status(record) == "error" or any(each.fails for each in found):
        return DIFFERS
    return AGREES if tested_something(record) else NOTHING_TESTED
