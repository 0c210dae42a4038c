"""Many runs of a model as tables of numbers, with no object for each: what to edit and to watch, and where.

A *row* is a stretch of positions and a list of targets. An *entry* is one of those targets at one token.
A target is a site's number (see `Anatomy`) and an index: a head, or for a feature its id and the site that it writes.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from circuit_claims.engine.plan.tree import Nodes, ragged
from circuit_claims.models.tokens import Ids

type Table = Any
"""A structured array. numpy's stubs know nothing of its fields, and as an `NDArray` it costs mypy over a minute."""


class Of(IntEnum):
    """What is edited or watched."""

    FEATURES = 0
    SITES = 1
    EDGES = 2


class Operation(IntEnum):
    """What an edit does with its operand, which is its factor times its source."""

    SET = 0
    ADD = 1
    PROJECT_OUT = 2


# In place of the number of a mean over donors, a source may be:
ONE = -1
OWN = -2
"""The same token's clean value."""
DIRECTION = -3
EVERY_HEAD = -1
NOWHERE = -1
"""As a watch's `to`: the whole pattern is wanted, or the site is no pattern."""


def _integers(*names: str) -> list[tuple[str, Any]]:
    return [(name, np.int32) for name in names]


# `place` is that of the edit or the watch, among its run's. The row covers `positions` tokens from `position` on, and
# `targets` entries of `Runs.targets` from `target` on.
_ROW = _integers("run", "place", "position", "positions", "target", "targets")
_ENTRY = _integers("run", "place", "position", "site", "index", "node")
# Along edges, the change times `sign` reaches `Runs.receivers[into]`.
_ROUTE = [("of", np.int8), ("into", np.int32), ("sign", np.int8), ("through_mlps", bool)]
# Each further position takes the source `source_step` further on.
_CHANGE = [
    ("operation", np.int8),
    *_integers("source", "source_step", "direction"),
    ("factor", float),
    ("lasting", bool),
]
# Attention is summed from `to` up to `to_stop`, which move on by `to_step` with each further position.
_READING = [("of", np.int8), *_integers("width", "to", "to_stop", "to_step")]
EDIT, WATCH = np.dtype(_ROW + _ROUTE + _CHANGE), np.dtype(_ROW + _READING)
# `step` counts the tokens of the answer, and is 0 in the prompt. A patch replaces what an `overwritten` feature writes.
EDITED = np.dtype([*_ENTRY, *_ROUTE, *_CHANGE, ("step", np.int32), ("overwritten", bool)], align=True)
WATCHED = np.dtype(_ENTRY + _READING)
NO_ENTRIES = np.empty(0, EDITED)


class Origin(NamedTuple):
    """A token of a clean sequence."""

    sequence: int
    position: int


class Direction(NamedTuple):
    """A vector that was given, with a row for each head; or the difference of two sources."""

    vector: NDArray[np.float32] | None = None
    toward: int = 0
    away: int = 0
    norm: float | None = None
    heads: tuple[int, ...] = ()
    """Those over which the norm is taken."""

    @property
    def sources(self) -> tuple[int, ...]:
        return (self.toward, self.away) if self.vector is None else ()


class Receiver(NamedTuple):
    site: int
    head: int


class Readout(NamedTuple):
    """A whole site; or with `features`, those among the ones that write there."""

    site: int
    features: tuple[int, ...] = ()


@dataclass(frozen=True)
class Runs:
    """Both tables are in the order of the runs, and within a run in the order in which it lists them."""

    sequences: Sequence[Ids]
    """Prompts and donors."""
    prompts: Nodes
    """Each run's place in `sequences`."""
    frozen: NDArray[np.bool_]
    edits: Table = field(default_factory=lambda: np.empty(0, EDIT))
    watches: Table = field(default_factory=lambda: np.empty(0, WATCH))
    targets: Nodes = field(default_factory=lambda: np.empty((0, 2), np.int64))
    sources: Sequence[Sequence[Origin]] = ()
    """Each is the mean over its origins. One that has none is in `averaged`."""
    directions: Sequence[Direction] = ()
    receivers: Sequence[Sequence[Receiver]] = ()
    """Each list is in the order of a pass."""
    reads_all_logits: bool = False
    """Whether logits are read before a prompt's last token too."""
    averaged: Mapping[Readout, Mapping[int, Tensor]] = field(default_factory=dict)
    """Means that were taken beforehand. For each source, a row for each head or feature."""

    def __len__(self) -> int:
        return len(self.prompts)

    def __getitem__(self, some: slice) -> Self:
        """Some consecutive runs, numbered from zero."""

        def rows(table: Table) -> Table:
            first, stop = table["run"].searchsorted([some.start, some.stop])
            part = table[first:stop].copy()
            part["run"] -= some.start
            return part

        tables = {"edits": rows(self.edits), "watches": rows(self.watches)}
        return replace(self, prompts=self.prompts[some], frozen=self.frozen[some], **tables)

    def lengths(self) -> Nodes:
        """Of each run's prompt."""
        distinct, of_run = np.unique(self.prompts, return_inverse=True)
        return np.array([len(self.sequences[sequence]) for sequence in distinct.tolist()], np.int64)[of_run]

    def first_edited(self) -> Nodes:
        """Each run's first position with an edit, or else its length."""
        first = self.lengths()
        np.minimum.at(first, self.edits["run"], self.edits["position"].astype(np.int64))
        return first

    def sources_used(self) -> list[tuple[int, int]]:
        """Each mean that is read, with the first run that reads it."""
        used, runs = [], self.edits["run"]
        sources, first_rows = np.unique(self.edits["source"], return_index=True)
        for source, row in zip(sources.tolist(), first_rows.tolist(), strict=True):
            used += [(source, int(runs[row]))] * (source >= 0)
        directed = np.flatnonzero(self.edits["source"] == DIRECTION)
        numbers, first_rows = np.unique(self.edits["direction"][directed], return_index=True)
        for number, run in zip(numbers.tolist(), runs[directed[first_rows]].tolist(), strict=True):
            used += [(source, run) for source in self.directions[number].sources]
        return used

    def reads(self, edits: Table, is_chosen: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Whether each of these rows or entries reads one of the chosen sources, itself or through its direction."""
        found, is_mean = np.zeros(len(edits), bool), edits["source"] >= 0
        found[is_mean] = is_chosen[edits["source"][is_mean]]
        if (is_directed := edits["source"] == DIRECTION).any():
            numbers, of_edit = np.unique(edits["direction"][is_directed], return_inverse=True)
            chosen = [any(is_chosen[s] for s in self.directions[n].sources) for n in numbers.tolist()]
            found[is_directed] = np.array(chosen)[of_edit]
        return found

    def receiver_at(self, place: int, into: Nodes) -> Nodes:
        """The site of the first (0) or the last (-1) in each of these lists of receivers."""
        distinct, of_each = np.unique(into, return_inverse=True)
        return np.array([self.receivers[each][place].site for each in distinct.tolist()], np.int64)[of_each]

    def entries(self, rows: Table) -> Table:
        """One for each position of each row and each of its targets, in that order."""
        counts = rows["positions"] * rows["targets"]
        row, place = ragged(counts)
        further, target = np.divmod(place, rows["targets"][row])
        entries = np.zeros(len(row), EDITED if rows.dtype == EDIT else WATCHED)
        for name in {*(entries.dtype.names or ())}.intersection(rows.dtype.names or ()):
            if rows[name].any():  # most are zero throughout
                entries[name] = rows[name].repeat(counts)
        entries["site"], entries["index"] = self.targets[rows["target"][row] + target].T
        entries["position"] += further
        for name, step in _STEPS[rows.dtype]:
            if rows[step].any():
                entries[name] += further * entries[step]
        return entries


_STEPS = {EDIT: [("source", "source_step")], WATCH: [("to", "to_step"), ("to_stop", "to_step")]}


def combined(*columns: NDArray[Any]) -> Nodes:
    """One number for each row, which sorts as the columns do."""
    return np.asarray(np.ravel_multi_index(columns, [int(column.max(initial=0)) + 1 for column in columns]))


def distinct(*columns: NDArray[Any]) -> tuple[Nodes, Nodes]:
    """The first row with each distinct combination of these, in their order, and which of them each row has."""
    _, first, of_row = np.unique(combined(*columns), return_index=True, return_inverse=True)
    return first, of_row
