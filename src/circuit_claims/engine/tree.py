"""A batch as a tree of tokens, in which whatever two sequences share is computed once.

A *clean* node is a token of an unedited sequence. An *edited* node has a clean twin, and equals it up to
the MLP of the layer at which it *joins*: below that it costs nothing. The tree grows in rounds (the
prompts, then each step of their continuations), and keeps its keys and values between them.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from transformers import AttentionInterface

CLEAN = -1
"""The joining layer of a clean node, which runs through every layer."""
ATTENTION = "circuit_claims_tree"
_BLOCK = 128


class Tree:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.token: list[int] = []
        self.parent: list[int] = []
        self.position: list[int] = []
        self.twin: list[int] = []
        self.join: list[int] = []
        self.frozen: list[bool] = []
        self._children: dict[tuple[int, int], int] = {}
        self.computed = 0
        self.layers: dict[int, Kept] = {}

    def _add(self, token: int, parent: int, twin: int | None, join: int, frozen: bool) -> int:
        node = len(self.token)
        self.token.append(token)
        self.parent.append(parent)
        self.position.append(self.position[parent] + 1 if parent >= 0 else 0)
        self.twin.append(node if twin is None else twin)
        self.join.append(join)
        self.frozen.append(frozen)
        return node

    def child(self, parent: int, token: int) -> int:
        """`token` after `parent` (or -1, the start), with no edit of its own and free attention."""
        node = self._children.get((parent, token))
        if node is None:
            join = self.join[parent] if parent >= 0 else CLEAN
            twin = None if join == CLEAN else self.child(self.twin[parent], token)
            node = self._children[parent, token] = self._add(token, parent, twin, join, frozen=False)
        return node

    def path(self, tokens: tuple[int, ...], start: int = -1) -> list[int]:
        return [start := self.child(start, token) for token in tokens]

    def edited(self, twin: int, parent: int, join: int, frozen: bool) -> int:
        return self._add(self.token[twin], parent, twin, join, frozen)


@dataclass
class Kept:
    """What one layer keeps between rounds. `row` finds a node in each table, or its twin if not joined."""

    row: Tensor
    tables: dict[str, Tensor] = field(default_factory=dict)

    def extend(self, name: str, rows: Tensor) -> Tensor:
        self.tables[name] = torch.cat([self.tables[name], rows]) if name in self.tables else rows
        return self.tables[name]


class Round:
    """The nodes not yet computed, in the order in which they join: a layer runs the first `live` rows."""

    def __init__(self, tree: Tree) -> None:
        self.tree, self.first = tree, tree.computed
        tree.computed = len(tree.token)
        self._parent, self._position = np.array(tree.parent), np.array(tree.position)
        self._twin, self._frozen = np.array(tree.twin), np.array(tree.frozen)
        join = np.array(tree.join[self.first :])
        order = np.argsort(join, kind="stable")
        self._joins, nodes = join[order], order + self.first
        self._rank = np.argsort(order)
        self.tokens = self._tensor(np.array(tree.token)[nodes])
        self.positions = self._tensor(self._position[nodes])
        self.twins = self._tensor(self._twin[nodes])
        self._ranks = self._tensor(self._rank)
        self._blocks = [self._block(nodes[i : i + _BLOCK]) for i in range(0, len(nodes), _BLOCK)]
        # A frozen node attends as its twin does. Only prompts are frozen, so both are in this round.
        asking = np.where(self._frozen[nodes], self._twin[nodes], nodes)
        self._queries = self._tensor(self._rank[asking - self.first])

    def _tensor(self, array: Any) -> Tensor:
        return torch.from_numpy(array).to(self.tree.device)

    def rows(self, nodes: Any) -> Tensor:
        return self._tensor(self._rank[np.array(nodes, dtype=np.int64) - self.first])

    def live(self, layer: int) -> int:
        """How many nodes have joined before this layer."""
        return int(np.searchsorted(self._joins, layer))

    def _block(self, nodes: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """For a few queries: the nodes that give keys and values, their positions, and who may see which."""
        rows, seen = [], []
        row, ancestor, frozen = np.arange(len(nodes)), nodes, self._frozen[nodes]
        while len(row):
            rows.append(row)
            key = np.where(frozen[row], self._twin[ancestor], ancestor)
            seen.append(2 * ancestor + (key != ancestor))
            more = self._parent[ancestor] >= 0
            row, ancestor = row[more], self._parent[ancestor[more]]
        columns, column = np.unique(np.concatenate(seen), return_inverse=True)
        hidden = np.ones((len(nodes), len(columns)), dtype=bool)
        hidden[np.concatenate(rows), column] = False
        values = columns // 2
        keys = np.where(columns % 2, self._twin[values], values)
        return (
            self._tensor(keys),
            self._tensor(values),
            self._tensor(self._position[values]),
            self._tensor(hidden),
        )

    def enter(self, layer: int) -> Kept:
        """Gives this round's nodes their rows in the layer's tables."""
        kept = self.tree.layers.setdefault(layer, Kept(self._ranks[:0]))
        row = torch.cat([kept.row, self._ranks + len(kept.tables.get("keys", ()))])
        twins = self.twins[self._ranks]
        row[self.first :] = torch.where(self._ranks < self.live(layer), row[self.first :], row[twins])
        kept.row = row
        return kept

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scaling: float, cap: Any, window: Any
    ) -> Float[Tensor, "token head d_head"]:
        """transformers' eager attention, on [token, head, d_head], a block of queries at a time."""
        kept = self.tree.layers[layer]
        keys, values = kept.extend("keys", key), kept.extend("values", value)
        live, heads, d_head = query.shape
        query, output = query[self._queries[:live]], []
        for start, (key_nodes, value_nodes, positions, hidden) in zip(
            range(0, live, _BLOCK), self._blocks, strict=False
        ):
            q = query[start : start + _BLOCK]
            n, hidden = len(q), hidden[: len(q)]
            if window:
                hidden = hidden | (self.positions[start : start + n, None] - positions >= window)
            q = q.transpose(0, 1).reshape(key.shape[1], -1, d_head)  # heads that share keys, together
            scores = q @ keys[kept.row[key_nodes]].permute(1, 2, 0) * scaling
            if cap:
                scores = scores.div_(cap).tanh_().mul_(cap)
            scores = scores.view(heads, n, -1).masked_fill_(hidden, -torch.inf)
            pattern = scores.softmax(-1, dtype=torch.float32).to(q.dtype).view(*q.shape[:2], -1)
            mixed = pattern @ values[kept.row[value_nodes]].transpose(0, 1)
            output.append(mixed.view(heads, n, d_head).transpose(0, 1))
        return torch.cat(output)


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, this_round: Round, **kwargs: Any
) -> tuple[Tensor, None]:
    q, k, v = (x[0].transpose(0, 1) for x in (query, key, value))
    settings = kwargs["scaling"], kwargs.get("softcap"), kwargs.get("sliding_window")
    return this_round.attend(module.layer_idx, q, k, v, *settings)[None], None


AttentionInterface.register(ATTENTION, _attention)
