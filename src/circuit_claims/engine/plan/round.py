"""One pass over the tree: which of its nodes run each layer, and in which rows."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from circuit_claims.engine.plan.tree import ROOT, Nodes, Tree, upload
from circuit_claims.models.anatomy import layer_of, start_of


class Round:
    """The nodes not yet computed, as rows in the order in which they start, with the spare ones first."""

    def __init__(self, tree: Tree, stop: int | None = None, is_read: NDArray[np.bool_] | None = None) -> None:
        """The nodes from `stop` on are left for a later round. By node, whether the last layer's output `is_read`."""
        self.tree, self.first, self.is_read = tree, len(tree.computed), is_read
        self.parent, self.position, self.original, self._start, frozen = (
            np.array(column)[:stop]
            for column in (tree.parent, tree.position, tree.original, tree.start, tree.frozen)
        )
        self.frozen, self._spare = frozen.astype(bool), np.array(tree.spare, bool)[:stop]
        self._spare_rows = int(self._spare[self.first :].sum())
        self.longest = int(self.position[self.first :].max()) + 1
        """The length of the longest sequence that ends in this round."""
        order = np.lexsort((self._earliest(), self._start[self.first :], ~self._spare[self.first :]))
        self.nodes: Nodes = order + self.first
        self._rows = np.argsort(order)
        self._row_starts = self._start[self.nodes]
        self._live: dict[int, slice] = {}
        self.first_layer = int(self._row_starts[0])
        """The first that any of the rows runs."""
        self.starts = set(np.flatnonzero(np.bincount(tree.start)).tolist())
        """The layers at which nodes start, in this round or any other."""
        tree.computed = np.concatenate([tree.computed, self.nodes])
        self.tokens = self.upload(np.array(tree.token)[self.nodes])
        self.positions = self.upload(self.position[self.nodes])
        self._table_rows: dict[tuple[int, bool], Tensor] = {}

    def _earliest(self) -> Nodes:
        """Each new node's earliest ancestor among the new. In their order, an answer's tokens are neighbours."""
        parents = self.parent[self.first :] - self.first
        earliest: Nodes = np.where(parents < 0, np.arange(len(parents)), parents)
        for _ in range(self.longest.bit_length()):
            earliest = earliest[earliest]  # twice as far
        return earliest

    def upload(self, numbers: NDArray[Any]) -> Tensor:
        return upload(numbers, self.tree.device)

    def layer_with_rows_of(self, site: int) -> int:
        """An MLP's output has the next layer's rows, except that spare ones stop only after it. None starts there."""
        return layer_of(site) if start_of(site) == self.tree.stop else int(start_of(site))

    def live(self, layer: int) -> slice:
        """The rows that run this layer."""
        if layer not in self._live:
            stopped = self._spare_rows if layer >= self.tree.stop else 0
            self._live[layer] = slice(stopped, int(self._row_starts.searchsorted(layer, side="right")))
        return self._live[layer]

    def rows(self, nodes: ArrayLike, layer: int) -> Tensor:
        """Where some of this round's nodes are, among those that run this layer."""
        return self.upload(self._rows[np.asarray(nodes) - self.first] - self.live(layer).start)

    def ancestors(self, nodes: Nodes, reach: int) -> Nodes:
        """Along a new last axis: each node, its parent and so on, `reach` in all. Past the first token, ROOT."""
        ancestors = nodes[..., None]
        jump = np.append(self.parent, ROOT)  # ROOT is -1, so it now leads to itself
        while ancestors.shape[-1] < reach:
            ancestors = np.concatenate([ancestors, jump[ancestors]], axis=-1)
            jump = jump[jump]  # twice as far
        return ancestors[..., :reach]

    def running(self, layer: int) -> NDArray[np.bool_]:
        """Whether each node runs this layer, in this round or one before."""
        return np.where(self._spare, layer < self.tree.stop, self._start <= layer)

    def stand_ins(self, nodes: Nodes, layer: int) -> Nodes:
        """Each node, or its original if it starts after this layer."""
        return np.where(self._start[nodes] <= layer, nodes, self.original[nodes])

    def table_rows(self, layer: int) -> Tensor:
        """For every node of the tree, its row in the layer's tables; its original's, if it starts later."""
        since = max(start for start in self.starts if start <= layer), layer >= self.tree.stop
        if since not in self._table_rows:
            runs, order = self.running(layer), self.tree.computed
            row = np.empty_like(order)
            row[order] = runs[order].cumsum() - 1
            self._table_rows[since] = self.upload(np.where(runs, row, row[self.original]).clip(0))
        return self._table_rows[since]
