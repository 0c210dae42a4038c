"""One batch's use of the prefix cache.

A cached token starts at the first layer in which an edit or a watch could read it. One that is only attended to does
not run at all.
"""

from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from circuit_claims.engine.plan.layout import Plan
from circuit_claims.engine.plan.round import Round
from circuit_claims.engine.plan.tree import NEVER, ROOT, Nodes
from circuit_claims.engine.prefixes.cache import NO_SLOT, PrefixCache

_ATTENDED = ("keys", "values")


class Reuse:
    def __init__(self, cache: PrefixCache, plan: Plan, depth: int) -> None:
        """The batch runs `depth` layers."""
        self._cache, self._plan, self._depth = cache, plan, depth
        self._seen_before = len(cache)
        self._slots = {ROOT: ROOT}
        """By clean node. A batch that could never fit takes none."""
        self._fits = plan.clean_nodes <= cache.capacity and depth > 0

    @cached_property
    def _first_layer(self) -> int:
        """That a cached node runs, if it runs."""
        return min(self._plan.first_layer_read(), self._depth - 1)

    def next_round(self, is_read: NDArray[np.bool_] | None = None) -> tuple[Round, "Returning | None"]:
        """That of the nodes that have not run yet, and those of them that the cache has seen before."""
        tree = self._plan.tree
        nodes, slots = self._returning()
        if not len(nodes):
            return Round(tree, is_read=is_read), None
        held, needed = self._cache.layers[slots], np.full(len(nodes), self._depth)
        needed[np.array(tree.spare, bool)[nodes]] = min(tree.stop, self._depth)
        starts = np.minimum(held - 1, self._first_layer).clip(0)
        if not len(tree.computed):  # later rounds hold only what was asked about
            starts[(held >= needed) & ~self._plan.clean_read()[nodes]] = NEVER
        tree.start_later(nodes, starts)
        this_round = Round(tree, is_read=is_read)
        return this_round, Returning(self._cache, this_round, nodes, slots, needed)

    def _returning(self) -> tuple[Nodes, Nodes]:
        """Gives the new clean nodes their slots. Gives those that had one before this batch, and their slots."""
        tree, slots, found = self._plan.tree, self._slots, []
        for node in tree.new_clean().tolist() if self._fits else ():
            slot = slots[node] = self._cache.slot(slots[tree.parent[node]], tree.token[node])
            if NO_SLOT < slot < self._seen_before:
                found.append((node, slot))
        nodes, their_slots = np.array(found, np.int64).reshape(-1, 2).T
        return nodes, their_slots


class Returning:
    """Those of a round's nodes that were seen before. They take from the cache what it has, and give it the rest."""

    def __init__(
        self, cache: PrefixCache, this_round: Round, nodes: Nodes, slots: Nodes, needed: Nodes
    ) -> None:
        """Each node is `needed` for so many layers."""
        self._cache, self._round, self._tree = cache, this_round, this_round.tree
        self._nodes, self._slots, self._held, self._needed = nodes, slots, cache.layers[slots], needed
        self._slot_of = np.zeros(len(self._tree), np.int64)
        self._slot_of[nodes] = slots
        self._to_fill = range(self._held.min(), needed.max())
        """The layers in which the cache may lack something."""
        for layer in range(needed.max()):
            if len(waiting := this_round.nodes[this_round.cached(layer)[this_round.nodes]]):
                their_slots = this_round.upload(self._slot_of[waiting])
                for kind in _ATTENDED:
                    self._tree.keep((kind, layer), cache.get((kind, layer), their_slots))

    def _lacking(self, layer: int) -> Nodes:
        return self._nodes[(self._held <= layer) & (layer < self._needed)]

    def _put(self, name: tuple[str, int], nodes: Nodes, rows: Tensor) -> None:
        self._cache.put(name, self._round.upload(self._slot_of[nodes]), rows)

    def entering(self, layer: int, stream: Tensor) -> Tensor:
        """The stream of a layer's rows, with those of the cached nodes that start there."""
        this_round = self._round
        if layer in this_round.cached_starts:
            before, live = this_round.live(layer - 1), this_round.live(layer)
            spare, others = (
                self._cache.get(("stream", layer), this_round.upload(self._slot_of[nodes]))
                if len(nodes)
                else stream[:0]
                for nodes in (
                    this_round.nodes[live.start : before.start],
                    this_round.nodes[before.stop : live.stop],
                )
            )
            stream = torch.cat([spare, stream, others])
        if layer in self._to_fill and len(nodes := self._lacking(layer)):
            self._put(("stream", layer), nodes, stream[this_round.rows(nodes, layer)])
        return stream

    def finish(self) -> None:
        """Once the pass is over. One that fails leaves the cache as it was."""
        for layer in self._to_fill:
            if len(nodes := self._lacking(layer)):
                rows = self._round.key_rows(layer)[self._round.upload(nodes)]
                for kind in _ATTENDED:
                    self._put((kind, layer), nodes, self._tree.kept((kind, layer))[rows])
        self._cache.layers[self._slots] = np.maximum(self._held, self._needed)
