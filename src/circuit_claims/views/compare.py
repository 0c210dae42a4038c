"""What differs between two runs: verdicts, numbers and provenance."""

from collections.abc import Iterator, Sequence
from typing import Any

from circuit_claims.errors import ClaimsError
from circuit_claims.record.schema import Record, Run
from circuit_claims.views import words

_MOVES = 5
_CASES = 8


def flips(a: Run, b: Run) -> list[str]:
    """Claims whose verdict, or any of whose cases, changed. One that is no longer tested counts too."""
    lines = []
    for id in dict.fromkeys(claim.id for claim in a.claims):
        before, after = a.claim(id), b.claim(id)
        assert before
        was = {case.id: case.holds for case in before.cases}
        now = {case.id: case for case in after.cases} if after else {}
        changed = [
            f"{case} {words.outcome(now[case]) if case in now else 'missing'}"
            for case, holds in was.items()
            if holds != (now[case].holds if case in now else None)
        ]
        if after is None and before.origin == "setup":
            continue  # such checks depend on the options, not on the model
        if changed or (after and before.verdict != after.verdict):
            more = f", and {len(changed) - _CASES} more" if len(changed) > _CASES else ""
            lines.append(
                f"{id}: {words.tally(before)} -> {words.tally(after)} ({', '.join(changed[:_CASES])}{more})"
            )
    return lines


def _moves(a: Run, b: Run) -> Iterator[tuple[str, list[str]]]:
    """Random draws share a label but not their features, so they are left out."""
    before = {
        (m.member, m.condition, m.prompt): m for m in a.measurements if not m.condition.startswith("random-")
    }
    same_features = a.resolved_subject.supernodes == b.resolved_subject.supernodes
    moved: dict[str, list[tuple[float, str]]] = {"probabilities": [], "activations": []}
    for new in b.measurements:
        old = before.get((new.member, new.condition, new.prompt))
        if old is None or (new.condition == "custom" and old.edits != new.edits):
            continue
        where = f"{new.member or new.prompt}, {new.condition}"
        for answer, q in new.answers.items():
            if q is not None and (p := old.answers.get(answer)) is not None and p != q:
                moved["probabilities"].append((abs(p - q), f"{where}: {answer} {p:.3f} -> {q:.3f}"))
        for name, values in new.activations.items() if same_features else ():
            for i, (x, y) in enumerate(zip(old.activations.get(name, ()), values, strict=False)):
                if x != y:
                    moved["activations"].append((abs(x - y), f"{where}: {name}[{i}] {x:.4g} -> {y:.4g}"))
    for kind, found in moved.items():
        yield f"{kind} that moved most", [line for _, line in sorted(found, reverse=True)[:_MOVES]]


def _flat(value: Any, prefix: str = "") -> dict[str, Any]:
    if not isinstance(value, dict):
        return {prefix: value}
    return {
        k: v for key, item in value.items() for k, v in _flat(item, f"{prefix}.{key}".lstrip(".")).items()
    }


def _provenance(a: Run, b: Run) -> list[str]:
    left_out = {"prompt_tokens", "answer_tokens", "replay_of"}
    old, new = (
        _flat(r.provenance.model_dump(exclude=left_out)) | {"evidence": words.evidence(r)} for r in (a, b)
    )
    lines = [f"{key}: {old.get(key)} -> {new.get(key)}" for key in old | new if old.get(key) != new.get(key)]
    tokens = a.provenance.prompt_tokens
    if retokenized := sum(
        tokens.get(prompt, ids) != ids for prompt, ids in b.provenance.prompt_tokens.items()
    ):
        lines.append(f"prompt_tokens: {retokenized} prompts have other token ids")
    return lines


def changes(a: Run, b: Run, brief: bool = False) -> list[str]:
    parts = [("verdicts that flipped", flips(a, b)), *_moves(a, b)]
    parts = [(title, lines[:2] if brief and i else lines) for i, (title, lines) in enumerate(parts)]
    parts += [] if brief else [("provenance that differs", _provenance(a, b))]
    return [
        line
        for title, lines in parts
        for line in [f"  {title}:{'' if lines else ' none'}", *(f"    {x}" for x in lines)]
    ]


def _pairs(first: Record, second: Record) -> Iterator[tuple[Run, Run | None]]:
    """Runs of one study pair up by subject; what is left is held against the first record's first."""
    for study, runs in words.by_study(first.runs).items():
        others = words.by_study(second.runs).get(study, [])
        fresh = [run for run in others if run.subject not in {r.subject for r in runs}]
        gone = [run for run in runs if run.subject not in {r.subject for r in others}]
        yield from ((a, b) for a in runs for b in others if a.subject == b.subject)
        for b in fresh:
            yield (gone[-1] if gone else words.base_of(b, runs) or runs[0]), b
        yield from ((a, None) for a in (gone[:-1] if fresh else gone))


def compare(records: Sequence[Record], names: Sequence[str]) -> tuple[list[str], bool]:
    """Each later record against the first, and whether any verdict flipped or went missing."""
    lines, flipped = [], False
    for record, name in zip(records[1:], names[1:], strict=True):
        pairs = list(_pairs(records[0], record))
        if not any(b for _, b in pairs):
            raise ClaimsError(f"{names[0]} and {name} have no study in common")
        for a, b in pairs:
            lines.append(f"{a.study}: {a.subject} ({names[0]}) -> {b.subject if b else 'missing'} ({name})")
            lines += changes(a, b) if b else []
            flipped |= bool(flips(a, b)) if b else any(claim.verdict != "not-tested" for claim in a.claims)
    return [words.printable(line) for line in lines], flipped
