"""The verdict table and its notes, as plain text."""

from circuit_claims.record.schema import Record, Run
from circuit_claims.views import compare, words

_CASES_SHOWN = 3


def table(runs: list[Run]) -> list[str]:
    """One study: claims down, subjects across."""
    rows = [
        [runs[0].study, *(run.subject for run in runs)],
        ["", *(f"({words.evidence(run)})" for run in runs)],
    ]
    for origin, ids in words.sections(runs).items():
        rows += [] if origin == "post" else [[], [f"{words.ORIGINS[origin]}:"]]
        rows += [[id, *(words.tally(run.claim(id)) for run in runs)] for id in ids]
    rows = [[words.printable(cell) for cell in row] for row in rows]
    widths = [max(len(row[i]) for row in rows if len(row) > 1) for i in range(len(runs) + 1)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _notes(run: Run, runs: list[Run]) -> list[str]:
    lines = [f"{run.subject}: {run.resolved_subject.note or ''}".rstrip()]
    if run.error:
        lines.append(f"  error: {run.error}")
    for claim in run.claims:
        refuted = [case for case in claim.cases if case.holds is False]
        news = [case for case in refuted if not case.known]
        # A known refutation of a control is in the report; the study's own, and any surprise, are here too.
        shown = refuted if claim.origin != "ours" or len(claim.cases) == 1 else news
        lines += [f"  refuted {claim.id}[{case.id}]: {case.observed}" for case in shown[:_CASES_SHOWN]]
        if rest := shown[_CASES_SHOWN:]:
            names = ", ".join(case.id for case in rest) if len(rest) <= 12 else f"{len(rest)} more"
            lines.append(f"  refuted {claim.id}: also {names}")
        if len(claim.cases) == 1 and claim.cases[0].holds and claim.id != "headline":
            lines.append(f"  holds {claim.id}: {claim.cases[0].observed}")
    if base := words.base_of(run, runs):
        lines += [
            f"  against {base.subject}:",
            *(f"  {line}" for line in compare.changes(base, run, brief=True)),
        ]
    return lines if len(lines) > 1 or run.resolved_subject.note else []


def summary(record: Record) -> list[str]:
    lines: list[str] = []
    for runs in words.by_study(record.runs).values():
        lines += ["", *table(runs), ""]
        lines += [words.printable(line) for run in runs for line in _notes(run, runs)]
    return lines[1:]
