"""A site's tensor during a pass, in which any node can be looked up and written."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from circuit_claims.engine.plan.round import Round
from circuit_claims.engine.plan.tree import Nodes, end_to_end

Values = Float[Tensor, "entry width"]


class Activations(ABC):
    """An index is a head or a feature. A node that has not started yet reads as its original."""

    def __init__(self, this_round: Round, site: int) -> None:
        self.round, self.site, self.upload = this_round, site, this_round.upload
        self._layer = this_round.layer_with_rows_of(site)
        self._rows = this_round.table_rows(self._layer)

    def rows(self, nodes: Nodes) -> Tensor:
        return self._rows[self.upload(nodes)]

    def own_rows(self, nodes: Nodes) -> Tensor:
        """Among those of this round alone."""
        return self.round.rows(nodes, self._layer)

    @abstractmethod
    def at(self, nodes: Nodes, indices: Nodes) -> Values: ...

    @abstractmethod
    def put(self, nodes: Nodes, indices: Nodes, values: Values) -> None: ...

    @abstractmethod
    def means(self, groups: Sequence[Sequence[int]], group: Nodes, indices: Nodes) -> Values:
        """For each entry, the mean at its index over its group of nodes."""


class Dense(Activations):
    def __init__(self, this_round: Round, site: int, table: Float[Tensor, "row index width"]) -> None:
        """The table may lack the rows of earlier rounds."""
        super().__init__(this_round, site)
        if missing := this_round.first and int(this_round.running(self._layer).sum()) - len(table):
            self._rows = self._rows - missing
        self.table = table
        """Replaced by a write, and never changed in place."""

    def at(self, nodes: Nodes, indices: Nodes) -> Values:
        return self.table[self.rows(nodes), self.upload(indices)]

    def put(self, nodes: Nodes, indices: Nodes, values: Values) -> None:
        self.table = self.table.index_put((self.rows(nodes), self.upload(indices)), values)

    def means(self, groups: Sequence[Sequence[int]], group: Nodes, indices: Nodes) -> Values:
        return self.whole_means(groups, self.table.dtype)[self.upload(group), self.upload(indices)]

    def whole_means(
        self, groups: Sequence[Sequence[int]], dtype: torch.dtype
    ) -> Float[Tensor, "group index width"]:
        nodes, offsets = end_to_end(groups)
        distinct, places = np.unique(nodes, return_inverse=True)
        table = self.table[self.rows(distinct)].flatten(1).to(dtype)
        means = torch.nn.functional.embedding_bag(
            self.upload(places), table, self.upload(offsets), mode="mean"
        )
        return means.view(-1, *self.table.shape[1:])
