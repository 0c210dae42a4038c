"""A batch as a tree of tokens, in which whatever two sequences share is computed once.

A *clean* node is a token of an unedited sequence. An *edited* node is a copy of a clean one, its *original*, which it
equals until an edit reaches it, so it *starts* at a later layer: below that it costs nothing. A *spare* node is a
clean one that only edits read, such as a donor's, so it *stops* once they are made. A *cached* node is a clean one
that starts later too, since an earlier batch computed its first layers. The tree grows in rounds (the prompts, then each step
of their continuations), and keeps its keys and values between them.
"""

import sys
from array import array
from collections.abc import Hashable, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from circuit_claims.models.tokens import Ids

Nodes = NDArray[np.int64]
ROOT = -1
"""The parent of a sequence's first token."""
NEVER = 1 << 30
"""The start of a cached node that is only attended to."""
_WORTH_STOPPING = 16
"""Stopping takes a second plan of attention, so it needs a spare node for every so many edited ones."""


def upload(numbers: NDArray[Any], device: torch.device) -> Tensor:
    """Without waiting for the work that is queued on a GPU."""
    tensor = torch.from_numpy(numbers.copy())
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


class Download:
    """A copy to the host that waits only for the work that was queued before it, and only once it is wanted."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy = tensor.to("cpu", non_blocking=tensor.is_cuda)
        self._done = torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None

    def result(self) -> Tensor:
        if self._done:
            self._done.synchronize()
        return self._copy


def ragged(counts: NDArray[Any]) -> tuple[Nodes, Nodes]:
    """For groups of these sizes laid end to end: each item's group, and its place in that group."""
    group = np.arange(len(counts)).repeat(counts)
    return group, np.arange(len(group)) - (counts.cumsum() - counts)[group]


def end_to_end(groups: Sequence[Sequence[int]]) -> tuple[Nodes, Nodes]:
    """The items of all these groups, and where each group begins."""
    sizes = np.array(list(map(len, groups)))
    return np.fromiter(chain.from_iterable(groups), np.int64), sizes.cumsum() - sizes


class Tree:
    """A node is an index into each of the arrays."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.token = array("q")
        self.parent = array("q")
        self.position = array("q")
        self.original = array("q")
        """A clean node is its own original."""
        self.start = array("q")
        """The first layer that the node runs through itself."""
        self.frozen = array("q")
        """Whether the node attends with its original's pattern."""
        self.spare = array("q")
        self.stop = sys.maxsize
        """The first layer that spare nodes do not run."""
        self.computed: Nodes = np.empty(0, dtype=np.int64)
        """The nodes of every round so far, in the order of their rows."""
        self.rounds: list[int] = []
        """How many nodes each has."""
        self._children: dict[tuple[int, int], int] = {}
        self._tables: dict[Hashable, tuple[Tensor, int]] = {}
        """Each with the number of its rows that are filled."""

    def __len__(self) -> int:
        return len(self.token)

    def child(self, parent: int, token: int) -> int:
        """`token` after `parent`, with no edit of its own and free attention."""
        if (node := self._children.get((parent, token))) is not None:
            return node
        if parent == ROOT or self.original[parent] == parent:
            return self._clean_chain((token,), parent)[0]
        original = self.child(self.original[parent], token)
        node = self._children[parent, token] = len(self)
        self.token.append(token)
        self.parent.append(parent)
        self.position.append(self.position[parent] + 1)
        self.original.append(original)
        self.start.append(self.start[parent])
        self.frozen.append(False)
        self.spare.append(self.spare[parent])
        return node

    def path(self, tokens: Ids, after: int = ROOT) -> list[int]:
        nodes: list[int] = []
        for token in tokens:
            if (after, token) not in self._children and (after == ROOT or self.original[after] == after):
                return nodes + self._clean_chain(tokens[len(nodes) :], after)
            after = self.child(after, token)
            nodes.append(after)
        return nodes

    def _clean_chain(self, tokens: Ids, parent: int) -> list[int]:
        """Once a clean sequence has left all others, the rest of its tokens are added at once."""
        nodes = list(range(len(self), len(self) + len(tokens)))
        position, parents = 0 if parent == ROOT else self.position[parent] + 1, [parent, *nodes[:-1]]
        self._children.update(zip(zip(parents, tokens, strict=True), nodes, strict=True))
        self.spare.extend([parent != ROOT and self.spare[parent]] * len(nodes))
        self.token.extend(tokens)
        self.parent.extend(parents)
        self.position.extend(range(position, position + len(nodes)))
        self.original.extend(nodes)
        for zeros in (self.start, self.frozen):
            zeros.extend([0] * len(nodes))
        return nodes

    def children(self, parents: Nodes, tokens: Nodes) -> Nodes:
        """As `child`, for many at once. An edited child is shared only within one call."""
        size = int(tokens.max()) + 1
        pairs, of_pair = np.unique(parents * size + tokens, return_inverse=True)
        parents, tokens = np.divmod(pairs, size)
        originals = np.array(self.original)[parents]
        clean, of_clean = np.unique(originals * size + tokens, return_inverse=True)
        nodes = np.array([self.child(*divmod(pair, size)) for pair in clean.tolist()])[of_clean]
        own = np.flatnonzero(originals != parents)
        numbers = len(self) + np.arange(len(own))
        self.edited_all(
            nodes[own], parents[own], np.array(self.start)[parents[own]], np.zeros(len(own), bool)
        )
        nodes[own] = numbers
        children: Nodes = nodes[of_pair]
        return children

    def edited_all(self, originals: Nodes, parents: Nodes, starts: Nodes, frozen: NDArray[np.bool_]) -> None:
        """Adds many edited nodes at once, numbered in order from `len(self)`."""
        tokens, positions = np.array(self.token)[originals], np.array(self.position)[originals]
        columns = self.token, self.position, self.original, self.parent, self.start, self.frozen
        for column, values in zip(
            columns, (tokens, positions, originals, parents, starts, frozen), strict=True
        ):
            column.frombytes(values.astype(np.int64).tobytes())
        self.spare.frombytes(np.zeros(len(originals), np.int64).tobytes())

    def relatives(self, nodes: Nodes) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """For every node: whether it comes before one of these, and whether after. They themselves do both."""
        jump = np.append(self.parent, ROOT)  # ROOT is -1, so it now leads to itself
        before, after = np.zeros((2, len(jump)), bool)
        before[nodes] = after[nodes] = True
        for _ in range(int(np.max(self.position)).bit_length()):
            before[jump[before]] = True
            after |= after[jump]
            jump = jump[jump]  # twice as far
        return before[:-1], after[:-1]

    def spare_all_but(self, ends: Nodes, stop: int) -> None:
        """Clean nodes stop at this layer, unless they come before or after one of these nodes, which may be continued."""
        is_clean = np.array(self.original) == np.arange(len(self))
        before, after = self.relatives(ends)
        spare = is_clean & ~(before | after)
        if spare.sum() * _WORTH_STOPPING >= (~is_clean).sum():
            self.spare, self.stop = array("q", spare.astype(np.int64).tobytes()), stop

    def new_clean(self) -> Nodes:
        """The clean nodes that have not run yet."""
        nodes = np.arange(len(self.computed), len(self))
        return nodes[self.original[len(self.computed) :] == nodes]

    def start_later(self, nodes: Nodes, starts: Nodes) -> None:
        for node, start in zip(nodes.tolist(), starts.tolist(), strict=True):
            self.start[node] = start

    def kept(self, name: Hashable) -> Tensor:
        table, filled = self._tables[name]
        return table[:filled]

    def keep(self, name: Hashable, rows: Tensor) -> Tensor:
        """Adds a round's rows to a table, and returns the table."""
        if name not in self._tables:
            self._tables[name] = rows, len(rows)
            return rows
        table, filled = self._tables[name]
        size = filled + rows.shape[0]
        if size > table.shape[0] or torch.is_grad_enabled():
            # With room for some further rounds, so that a long answer does not copy its keys at every token.
            room = 0 if torch.is_grad_enabled() else min(size // 4, 32 * len(rows))
            table = torch.cat([table[:filled], rows, rows.new_empty(room, *rows.shape[1:])])
        else:
            table[filled:size] = rows
        self._tables[name] = table, size
        return table[:size]
