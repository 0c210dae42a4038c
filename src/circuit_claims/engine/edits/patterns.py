"""Attention patterns as a site. Fused attention never forms them, so those that are wanted are worked out here."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from circuit_claims.engine.edits.activations import Activations, Values
from circuit_claims.engine.forward.attention import Attended, soft_cap, softmax
from circuit_claims.engine.plan.round import Round
from circuit_claims.engine.plan.runs import distinct
from circuit_claims.engine.plan.tree import Nodes, end_to_end, ragged

_PAIRS = 1 << 17
"""How many keys or values are gathered at a time."""
_LONGEST_CHAIN = 64


class Patterns(Activations):
    """Each has a weight for every position of the batch's longest sequence."""

    def __init__(
        self, this_round: Round, site: int, attended: Attended, z: Float[Tensor, "row head d_head"]
    ) -> None:
        super().__init__(this_round, site)
        self._attended, self._width = attended, int(this_round.position.max()) + 1
        self._heads, self._sharing = z.shape[1], z.shape[1] // attended.keys.shape[1]
        self._written: list[tuple[Nodes, Values]] = []
        self.z = z
        """What this round's patterns mix."""

    def _in_parts(self, chains: Nodes, nodes: Nodes, heads: Nodes) -> Iterator[tuple[Nodes, Tensor, Tensor]]:
        """Some chains at a time, with the row of the keys at each position up to their last, and their key heads."""
        together = max(1, _PAIRS // self._width)
        for some in np.split(chains, range(together, len(chains), together)):
            last = nodes[some[:, -1]]
            back = self.round.position[last, None] - np.arange(self._width)
            earlier = np.take_along_axis(self.round.ancestors(last, self._width), back.clip(0), 1)
            rows = self.round.key_rows(self._layer)[self.upload(earlier)]
            yield some, rows, self.upload(heads[some[:, -1:]] // self._sharing)

    def _hidden(self, nodes: Nodes, window: int | None = None) -> Bool[Tensor, "*node position"]:
        """The positions that each cannot attend to."""
        own = self.upload(self.round.position[nodes, None])
        positions = torch.arange(self._width, device=own.device)
        return (positions > own) | (positions <= own - window) if window else positions > own

    def at(self, nodes: Nodes, indices: Nodes) -> Values:
        queries, keys, _, (scaling, cap, window, sinks) = self._attended
        attending, parts = np.where(self.round.frozen[nodes], self.round.original[nodes], nodes), []
        chains, slots = _chains(self.round.parent, attending, indices)
        for some, earlier, key_heads in self._in_parts(chains, attending, indices):
            heads = self.upload(indices[some])
            scores = (queries[self.rows(attending[some]), heads] @ keys[earlier, key_heads].mT).mul_(scaling)
            scores = soft_cap(scores, cap) if cap else scores
            scores = scores.masked_fill_(self._hidden(attending[some], window), -torch.inf)
            parts.append(softmax(scores, None if sinks is None else sinks[heads]).flatten(0, 1))
        patterns = torch.cat(parts).index_select(0, self.upload(slots))
        for written, values in self._written:
            places = written.searchsorted(nodes * self._heads + indices).clip(max=len(written) - 1)
            is_written = self.upload(written[places] == nodes * self._heads + indices)
            patterns = torch.where(is_written[:, None], values[self.upload(places)], patterns)
        return patterns

    def put(self, nodes: Nodes, indices: Nodes, values: Values) -> None:
        values, order = values.masked_fill(self._hidden(nodes), 0), np.lexsort((indices, nodes))
        self._written.append(((nodes * self._heads + indices)[order], values[self.upload(order)]))
        chains, slots = _chains(self.round.parent, nodes, indices)
        mixed = [
            values[self.upload(some)].to(self.z.dtype) @ self._attended.values[earlier, key_heads]
            for some, earlier, key_heads in self._in_parts(chains, nodes, indices)
        ]
        places = self.own_rows(nodes), self.upload(indices)
        self.z = self.z.index_put(places, torch.cat(mixed).flatten(0, 1)[self.upload(slots)])

    def means(self, groups: Sequence[Sequence[int]], group: Nodes, indices: Nodes) -> Values:
        first, of_entry = distinct(group, indices)
        (nodes, offsets), sizes = end_to_end(groups), np.array(list(map(len, groups)))[group[first]]
        mean, place = ragged(sizes)
        patterns = self.at(nodes[offsets[group[first]][mean] + place], indices[first][mean])
        sums = patterns.new_zeros(len(first), self._width).index_add(0, self.upload(mean), patterns)
        return (sums / self.upload(sizes[:, None]))[self.upload(of_entry)]


def _chains(parent: Nodes, nodes: Nodes, heads: Nodes) -> tuple[Nodes, Nodes]:
    """Entries of one head at consecutive tokens, which share their keys. Each chain is a row of places among the entries.

    A short one repeats its last. With them comes each entry's slot, among those rows laid end to end.
    """
    order = np.lexsort((nodes, heads))
    begins = np.append(True, (parent[nodes[order[1:]]] != nodes[order[:-1]]) | (np.diff(heads[order]) != 0))
    size = min(_LONGEST_CHAIN, len(order) // int(begins.sum()))
    column = ragged(np.diff(np.flatnonzero(begins), append=len(order)))[1] % size
    firsts = np.flatnonzero(column == 0)
    lasts = np.append(firsts[1:], len(order)) - 1
    slots = np.empty_like(order)
    slots[order] = ((column == 0).cumsum() - 1) * size + column
    return order[np.minimum(firsts[:, None] + np.arange(size), lasts[:, None])], slots
