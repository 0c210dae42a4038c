"""One pass over the tree: which of its nodes run each layer, and in which rows."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from circuit_claims.engine.plan.tree import NEVER, ROOT, Nodes, Tree, ragged, upload
from circuit_claims.models.anatomy import layer_of, start_of


class Round:
    """The nodes not yet computed, as rows. Those that run any one layer are consecutive.

    So the spare ones come first, in reverse order of their starts, and then the others, in the order of theirs.
    """

    def __init__(self, tree: Tree, stop: int | None = None, is_read: NDArray[np.bool_] | None = None) -> None:
        """The nodes from `stop` on are left for a later round. By node, whether the last layer's output `is_read`."""
        self.tree, self.first, self.is_read = tree, len(tree.computed), is_read
        self.parent, self.position, self.original, self._start, frozen = (
            np.array(column)[:stop]
            for column in (tree.parent, tree.position, tree.original, tree.start, tree.frozen)
        )
        self.frozen, self._spare = frozen.astype(bool), np.array(tree.spare, bool)[:stop]
        self._is_clean = self.original == np.arange(len(self.original))
        self.longest = int(self.position[self.first :].max()) + 1
        """The length of the longest sequence that ends in this round."""
        starts, spare = self._start[self.first :], self._spare[self.first :]
        order = np.lexsort((self._earliest(), np.where(spare, -starts, starts), ~spare))
        self.nodes: Nodes = order + self.first
        self._rows = np.argsort(order)
        self._spare_starts, self._other_starts = np.split(starts[order], [spare.sum()])
        self._live: dict[int, slice] = {}
        self.first_layer = int(starts.min())
        """The first that any of the rows runs."""
        self.past = self.first + int((starts == NEVER).sum())
        """How many of the tree's nodes are only attended to in this round."""
        every_start, is_clean = np.array(tree.start), np.array(tree.original) == np.arange(len(tree))
        self.edited_starts, self.cached_starts = (
            set(np.unique(every_start[which]).tolist()) - {0} for which in (~is_clean, is_clean)
        )
        """The layers after the first at which nodes start, in this round or any other."""
        self.starts = {0, *self.edited_starts, *self.cached_starts}
        tree.computed = np.concatenate([tree.computed, self.nodes])
        tree.rounds.append(len(self.nodes))
        self.tokens = self.upload(np.array(tree.token)[self.nodes])
        self.positions = self.upload(self.position[self.nodes])
        self._table_rows: dict[tuple[int, bool], Tensor] = {}
        self._key_rows: dict[tuple[int, bool], Tensor] = {}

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
            spare = len(self._spare_starts)
            first = spare if layer >= self.tree.stop else int((self._spare_starts > layer).sum())
            self._live[layer] = slice(
                first, spare + int(self._other_starts.searchsorted(layer, side="right"))
            )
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
        return (self._start <= layer) & ~self._stopped(layer)

    def cached(self, layer: int) -> NDArray[np.bool_]:
        """Whether each node has its keys and values in this layer from the prefix cache."""
        return self._is_clean & (self._start > layer) & ~self._stopped(layer)

    def _stopped(self, layer: int) -> NDArray[np.bool_]:
        return self._spare & (layer >= self.tree.stop)

    def stand_ins(self, nodes: Nodes, layer: int) -> Nodes:
        """Each node, or its original if it starts after this layer."""
        return np.where(self._start[nodes] <= layer, nodes, self.original[nodes])

    def table_rows(self, layer: int) -> Tensor:
        """For every node of the tree, its row in the layer's tables; its original's, if it starts later.

        A cached node gets a row that no table has, so that reading one by mistake is an error and never a result.
        """
        if (since := self._since(layer)) not in self._table_rows:
            rows = self._numbered(self.running(layer), self.tree.computed)
            rows[self.cached(layer)] = NEVER
            self._table_rows[since] = self.upload(rows)
        return self._table_rows[since]

    def key_rows(self, layer: int) -> Tensor:
        """The same in its tables of keys and values, where each round's cached nodes come before those that run."""
        if not self.cached_starts:
            return self.table_rows(layer)
        if (since := self._since(layer)) not in self._key_rows:
            runs, order, rounds = self.running(layer), self.tree.computed, self.tree.rounds
            order = order[np.lexsort((runs[order], ragged(np.array(rounds))[0]))]
            self._key_rows[since] = self.upload(self._numbered(runs | self.cached(layer), order))
        return self._key_rows[since]

    def _since(self, layer: int) -> tuple[int, bool]:
        """Is the same for all the layers that have the same rows."""
        return max(start for start in self.starts if start <= layer), layer >= self.tree.stop

    def _numbered(self, has_row: NDArray[np.bool_], order: Nodes) -> Nodes:
        """A node without a row gets its original's."""
        row = np.empty_like(order)
        row[order] = has_row[order].cumsum() - 1
        return np.where(has_row, row, row[self.original]).clip(0)
