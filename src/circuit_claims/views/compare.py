"""What differs between two runs, in words: verdicts, numbers and provenance."""

from collections.abc import Iterable, Iterator

from circuit_claims.record import verdicts
from circuit_claims.record.comparison import Comparison
from circuit_claims.record.schema import Record, Run
from circuit_claims.record.verdicts import Difference
from circuit_claims.spec.request import Measurement
from circuit_claims.views import words

_CASES_SHOWN = 8


def _flips(before: Run | None, after: Run | None, differences: Iterable[Difference]) -> list[str]:
    by_claim: dict[str, list[Difference]] = {}
    for difference in differences:
        by_claim.setdefault(difference.claim, []).append(difference)
    lines = []
    for claim, found in by_claim.items():
        was, now = (words.tally(run.claim(claim), run) if run else "-" for run in (before, after))
        cases = [f"{each.case} {words.said(each.found)}" for each in found[:_CASES_SHOWN]]
        cases += [f"and {len(found) - _CASES_SHOWN} more"] if len(found) > _CASES_SHOWN else []
        worse = "regression in " if any(each.change == "regression" for each in found) else ""
        lines.append(f"{worse}{claim}: {was} -> {now}; {', '.join(cases)}")
    return _section("verdicts that flipped", lines)


def _alike(before: Run, after: Run) -> Iterator[tuple[Measurement, Measurement]]:
    """With other features the edits differ too, so then what is compared is what watches those features."""
    same_features = before.resolved_subject.supernodes == after.resolved_subject.supernodes
    earlier = {(m.member, m.condition, m.prompt): m for m in before.measurements}
    for new in after.measurements:
        old = earlier.get((new.member, new.condition, new.prompt))
        if old and (old.edits == new.edits or (new.watch and not same_features)):
            yield old, new


def _moves(before: Run, after: Run, shown: int) -> list[str]:
    probabilities, activations = [], []
    for old, new in _alike(before, after):
        where = f"{new.member or new.prompt}, {new.condition}"
        for answer, q in new.answers.items():
            if q is not None and (p := old.answers.get(answer)) is not None and p != q:
                probabilities.append((abs(p - q), f"{where}: {answer} {p:.3f} -> {q:.3f}"))
        for name in (watch.name for watch in new.watch if watch in old.watch):
            values = zip(old.activations.get(name, ()), new.activations.get(name, ()), strict=False)
            activations += [
                (abs(x - y), f"{where}: {name}[{i}] {x:.4g} -> {y:.4g}")
                for i, (x, y) in enumerate(values)
                if x != y
            ]
    lines = []
    for kind, moved in (("probabilities", probabilities), ("activations", activations)):
        lines += _section(
            f"{kind} that moved most", [line for _, line in sorted(moved, reverse=True)[:shown]]
        )
    return lines


def _flat(value: object, prefix: str = "") -> dict[str, object]:
    if not isinstance(value, dict):
        return {prefix: value}
    flat: dict[str, object] = {}
    for key, item in value.items():
        flat |= _flat(item, f"{prefix}.{key}" if prefix else key)
    return flat


def _provenance(before: Run, after: Run) -> list[str]:
    left_out = {"prompt_tokens", "answer_tokens", "replay_of"}
    old, new = (
        _flat(run.provenance.model_dump(exclude=left_out)) | {"evidence": words.evidence(run)}
        for run in (before, after)
    )
    lines = [f"{key}: {old.get(key)} -> {new.get(key)}" for key in old | new if old.get(key) != new.get(key)]
    earlier, later = before.provenance.prompt_tokens, after.provenance.prompt_tokens
    if retokenized := sum(earlier[prompt] != later[prompt] for prompt in earlier.keys() & later.keys()):
        lines.append(f"prompt_tokens: {retokenized} prompts have other token ids")
    return _section("provenance that differs", lines)


def _section(title: str, lines: list[str]) -> list[str]:
    return [f"  {title}:{'' if lines else ' none'}", *(f"    {line}" for line in lines)]


def against_base(record: Record, run: Run, numbers: bool = True) -> list[str]:
    """For a run under --model, in brief. `numbers` adds those that moved most."""
    base = record.base_of(run)
    found = [each for each in verdicts.differences(record, only=run) if each.change != "unexpected"]
    return _flips(base, run, found) + (_moves(base, run, shown=2) if base and numbers else [])


def describe(comparison: Comparison, first: str, later: str) -> list[str]:
    """`first` and `later` name the two records."""
    lines = []
    for pairing in comparison.pairings:
        before, after = pairing.before, pairing.after
        study = next(run.study for run in (before, after) if run)
        was, now = (run.subject if run else "missing" for run in (before, after))
        lines.append(f"{study}: {was} ({first}) -> {now} ({later})")
        for name, run in ((first, before), (later, after)):
            lines += [f"  in {name}, {caveat}" for caveat in words.caveats(run)] if run else []
        if pairing.obstacle:
            lines.append(f"  not comparable: {pairing.obstacle}")
            continue
        lines += _flips(before, after, pairing.differences)
        lines += _moves(before, after, shown=5) + _provenance(before, after) if before and after else []
    if comparison.obstacle:
        lines.append(f"{first} and {later} are not comparable: {comparison.obstacle}")
    if comparison.exit_code == verdicts.NOTHING_TESTED:
        lines.append(f"nothing was tested in {later}")
    return [words.printable(line) for line in lines]
