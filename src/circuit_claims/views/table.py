"""The verdict table as plain text: claims down, subjects across."""

import re
from collections.abc import Collection, Iterator
from itertools import zip_longest
from textwrap import wrap

from circuit_claims.record.schema import Origin, Run
from circuit_claims.views import words

WIDTH = 120
MOST_RUNS = 3
"""Side by side."""
_NARROWEST_CELL, _WIDEST_CELL = 24, 30
_WIDTH_FOR_WORDING = 110
_FEW_ROWS = 5
_TIE = "\N{NO-BREAK SPACE}"


def has_wording(runs: list[Run], width: int) -> bool:
    """Whether there is room to say what each claim is, and what a claim of one case found."""
    return len(runs) == 1 and width >= _WIDTH_FOR_WORDING


def _is_blank(id: str, runs: list[Run]) -> bool:
    return all(words.tally(run.claim(id), run) in ("-", "not tested") for run in runs)


def _wrapped(text: str, width: int) -> list[str]:
    """A number stays with the word that follows it."""
    tied = re.sub(r"(?<=\d) (?=[a-z])", _TIE, words.printable(text))
    return [
        line.replace(_TIE, " ") for line in wrap(tied, width, subsequent_indent="  ", break_on_hyphens=False)
    ]


def _about(id: str, run: Run, width: int, both: bool) -> Iterator[str]:
    """What a claim says, what was found of it, or both."""
    if claim := run.claim(id):
        found = words.finding(claim)
        if both or not found:
            yield from _wrapped(words.wording(claim), width)
        if found:
            yield from _wrapped(f"  found: {found}" if both else found, width)


def table(runs: list[Run], origins: Collection[Origin], width: int = WIDTH) -> list[str]:
    """For runs of one study. The claims that none of them tested share a line."""
    sections = {origin: ids for origin, ids in words.sections(runs).items() if origin in origins}
    shown = [id for ids in sections.values() for id in ids if not _is_blank(id, runs)]
    worded = has_wording(runs, width)
    left = max((len(words.printable(id)) for id in shown), default=0)
    room = _WIDEST_CELL if worded else max(_NARROWEST_CELL, (width - left) // len(runs) - 2)
    cells = {id: [_wrapped(words.tally(run.claim(id), run), room) for run in runs] for id in shown}
    heading = [_wrapped(f"{run.subject} ({words.evidence(run)})", room) for run in runs if len(runs) > 1]
    columns = zip(*filter(None, [heading, *cells.values()]), strict=True)
    widths = [left, *(max(len(line) for cell in column for line in cell) for column in columns), 0]

    def row(*parts: list[str]) -> Iterator[str]:
        return (
            "  ".join(map(str.ljust, line, widths)).rstrip() for line in zip_longest(*parts, fillvalue="")
        )

    lines = list(row([], *heading)) if shown else []
    for origin, ids in sections.items():
        if origin != "source" and list(sections) != ["user"]:
            lines.append(f"{words.ORIGINS[origin]}:")
        for id in filter(cells.__contains__, ids):
            rest = max(_WIDEST_CELL, width - sum(widths) - 4)
            about = _about(id, runs[0], rest, both=len(shown) <= _FEW_ROWS) if worded else ()
            lines += row([words.printable(id)], *cells[id], list(about))
        if blank := [id for id in ids if id not in cells]:
            lines += _wrapped(f"not tested: {', '.join(blank)}", width)
    return lines
