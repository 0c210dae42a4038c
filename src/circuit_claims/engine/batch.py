"""One batch of requests on the fast engine: its prompts run first, and their continuations on demand."""

from collections.abc import Sequence
from itertools import islice

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from circuit_claims.engine.base import Engine
from circuit_claims.engine.edits import Edits, Mask
from circuit_claims.engine.network import Network
from circuit_claims.engine.plan import Plan
from circuit_claims.engine.reading import Query, Step, finite, short, summarise
from circuit_claims.engine.tree import Round, upload
from circuit_claims.spec.request import Request

_CPU_LOGIT_ROWS, _GPU_LOGIT_ROWS = 160, 640
"""Enough for an efficient product, and few enough that the allocator reuses the memory."""


class Batch:
    def __init__(
        self, engine: Engine, network: Network, requests: Sequence[Request], mask: Mask | None = None
    ) -> None:
        self.engine, self.network, self.requests = engine, network, requests
        self._top = max(request.top for request in requests)
        self._plan = Plan(engine, requests)
        prompts = Round(self._plan.tree)
        self._edits = Edits(engine, network, self._plan, prompts, mask)
        self._finals = network.run(prompts, self._edits.taps())
        """The last layer's output, in the order of `Tree.computed`."""

    def resid(self, queries: Sequence[Query]) -> Float[Tensor, "query d_model"]:
        """The last layer's output after each query's tokens. Those that are new run as one more round."""
        tree, nodes = self._plan.tree, []
        for query in queries:
            end = self._plan.ends[query.request]
            nodes.append(tree.path(query.tokens, after=end)[-1] if query.tokens else end)
        if len(tree.computed) < len(tree):
            self._finals = torch.cat([self._finals, self.network.run(Round(tree), taps={})])
        return self._finals[upload(np.argsort(tree.computed)[nodes], tree.device)]

    def ask(self, queries: list[Query]) -> list[Step]:
        resid = self.resid(queries)
        n = _CPU_LOGIT_ROWS if resid.device.type == "cpu" else _GPU_LOGIT_ROWS
        return [
            step
            for i in range(0, len(queries), n)
            for step in summarise(self.network.logits(resid[i : i + n]), queries[i : i + n], self._top)
        ]

    def activations(self) -> list[dict[str, tuple[float, ...]]]:
        """For each request, by the name of the watch."""
        values = map(short, finite(self._edits.watched.cpu()).tolist())
        positions = self.engine.vocabulary.positions
        return [
            {
                w.name: tuple(islice(values, len(w.features) * len(positions(request.prompt, w.position))))
                for w in request.watch
            }
            for request in self.requests
        ]

    def idle_edits(self) -> list[tuple[int, ...]]:
        """For each request, the places of its edits that changed nothing."""
        effective = self._edits.effective()
        return [
            tuple(place for place in range(len(request.edits)) if (index, place) not in effective)
            for index, request in enumerate(self.requests)
        ]
