"""The verdict table, its notes and the reason for the exit code, as plain text."""

from itertools import zip_longest
from textwrap import wrap

from circuit_claims.record import verdicts
from circuit_claims.record.schema import Case, Claim, Record, Run
from circuit_claims.views import compare, words

_CASES_SHOWN = 3
_NAMES_SHOWN = 12
_WIDTH = 90
"""Of the cells of one row, together."""


def table(runs: list[Run]) -> list[str]:
    """One study: claims down, subjects across."""
    rows = [
        [runs[0].study, *(run.subject for run in runs)],
        ["", *(f"({words.evidence(run)})" for run in runs)],
    ]
    width = max(30, _WIDTH // len(runs))
    for origin, ids in words.sections(runs).items():
        rows += [] if origin == "source" else [[], [f"{words.ORIGINS[origin]}:"]]
        for id in ids:
            cells = [wrap(words.tally(run.claim(id), run), width, subsequent_indent="  ") for run in runs]
            rows += map(list, zip_longest([id], *cells, fillvalue=""))
    rows = [[words.printable(cell) for cell in row] for row in rows]
    widths = [max(len(row[i]) for row in rows if len(row) > 1) for i in range(len(runs) + 1)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _claim_notes(claim: Claim) -> list[str]:
    refuted = [case for case in claim.cases if case.holds is False]
    if claim.origin == "control" and len(claim.cases) > 1:
        refuted = [case for case in refuted if not case.known]  # the known ones are in the report
    lines = [f"refuted {claim.id}[{case.id}]: {case.observed}" for case in refuted[:_CASES_SHOWN]]
    if rest := [case.id for case in refuted[_CASES_SHOWN:]]:
        lines.append(f"refuted {claim.id}: also {_some(rest)}")
    if len(claim.cases) == 1 and claim.cases[0].holds:
        lines.append(f"holds {claim.id}: {claim.cases[0].observed}")
    if len(claim.cases) == 1 and _was_tried(claim.cases[0]):
        lines.append(f"not tested {claim.id}: {claim.cases[0].why}")
    if changed := [case for case in claim.cases if case.was]:
        was = [f"{case.id} was {words.said(case.was)} and is {words.outcome(case)}" for case in changed]
        lines.append(f"the rule of {claim.id} has changed since the record was made: {_some(was)}")
    return lines


def _was_tried(case: Case) -> bool:
    """Whether it ran and could not be judged, for a reason of its own."""
    return case.holds is None and case.ran and {"absent", "taken", "untrusted"}.isdisjoint(case.marks)


def _some(names: list[str]) -> str:
    more = f", and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more


def _notes(run: Run, record: Record) -> list[str]:
    lines = [f"error: {run.error}"] if run.error else []
    lines += [f"partial: {run.incomplete}"] if run.incomplete else []
    doubts = dict.fromkeys(
        case.why for claim in run.claims for case in claim.cases if "untrusted" in case.marks
    )
    lines += [f"not tested: {why}" for why in list(doubts)[:_CASES_SHOWN]]
    lines += [line for claim in run.claims for line in _claim_notes(claim)]
    if base := record.base_of(run):
        lines += [f"against {base.subject}:", *compare.against_base(record, run)]
    if not lines and not run.resolved_subject.note:
        return []
    return [f"{run.subject}: {run.resolved_subject.note or ''}".rstrip(), *(f"  {line}" for line in lines)]


def _ending(record: Record, strict: bool) -> list[str]:
    """Why the exit code is what it is."""
    found = list(verdicts.differences(record, strict))
    failing = [f"{each.claim}[{each.case}] on {each.run.subject}" for each in found if each.fails]
    lines = []
    if failing:
        lines.append(f"{words.counted(len(failing), 'case')} not as expected: {_some(failing)}")
    if informing := len(found) - len(failing):
        lines.append(f"{words.counted(informing, 'difference')} that only --strict would fail on")
    if not verdicts.tested_something(record):
        lines.append("nothing was tested")
    return lines


def summary(record: Record, strict: bool = False) -> list[str]:
    lines: list[str] = []
    for runs in words.by_study(record.runs).values():
        lines += [*table(runs), ""]
        lines += dict.fromkeys(note for run in runs for note in words.study_notes(run))
        lines += [*(line for run in runs for line in _notes(run, record)), ""]
    return [words.printable(line) for line in lines + _ending(record, strict)]
