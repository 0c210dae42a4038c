"""The phrases that every view uses, so that no two can disagree."""

from collections import Counter
from collections.abc import Iterable

from circuit_claims.record.schema import Case, Claim, Origin, Run

ORIGINS: dict[Origin, str] = {
    "post": "The study's claims",
    "ours": "Our controls (not the post's)",
    "user": "Your claims",
    "setup": "Checks of the set-up",
}
OUTCOMES = {True: "holds", False: "refuted", None: "not tested"}
MARKS = {
    "implied": "the edit is zero there, so this follows from `selective`",
    "confounded": "negation alone already gives the injected answer",
    "seen": "the features were chosen while looking at this member",
}


def printable(text: str) -> str:
    """Records come from strangers: a control character is shown, never sent to the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def tally(claim: Claim | None) -> str:
    """A table's cell: `holds 12/12`, `refuted 10/12`, `holds 11/11, 1 not tested` or `not tested`."""
    if claim is None:
        return "-"
    counts = Counter(case.holds for case in claim.cases)
    tested, unrun = counts[True] + counts[False], sum(not case.ran for case in claim.cases)
    if claim.verdict == "not-tested":
        return f"not tested ({unrun} of {len(claim.cases)} not run)" if tested else "not tested"
    parts = [f"{claim.verdict} {counts[True]}/{tested}"]
    parts += [f"{counts[None]} not tested"] if counts[None] else []
    marks = Counter(mark for case in claim.cases for mark in case.marks if mark in ("implied", "confounded"))
    return ", ".join(parts + [f"{count} {mark}" for mark, count in marks.items()])


def evidence(run: Run) -> str:
    if run.replayed:
        return "replayed"
    return "measured" if run.measurements or run.derived else "not tested"


def outcome(case: Case) -> str:
    return OUTCOMES[case.holds]


def by_study(runs: Iterable[Run]) -> dict[str, list[Run]]:
    studies: dict[str, list[Run]] = {}
    for run in runs:
        studies.setdefault(run.study, []).append(run)
    return studies


def sections(runs: list[Run]) -> dict[Origin, list[str]]:
    """The ids of all the claims in these runs, by origin."""
    ids = {origin: [c.id for run in runs for c in run.claims if c.origin == origin] for origin in ORIGINS}
    return {origin: list(dict.fromkeys(found)) for origin, found in ids.items() if found}


def base_of(run: Run, runs: Iterable[Run]) -> Run | None:
    """For a run under `--model`, the run of the same study on the subject's own model."""
    base = run.resolved_subject.base
    alike = (r for r in runs if r.study == run.study and run.subject.startswith(f"{r.subject}+"))
    return next((r for r in alike if r.resolved_subject.model == base), None)
