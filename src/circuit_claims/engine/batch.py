"""One batch of requests on the fast engine.

Clean prompts, donors and edited tokens go through the layers together. An edit needs only activations of
its own layer, which are known by the time that it is applied, so the weights are read once for all of them.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from circuit_claims.engine.base import Engine, differs
from circuit_claims.engine.network import Hooks, Network
from circuit_claims.engine.reading import Query, Step, finite, short, summarise
from circuit_claims.engine.tree import Round, Tree
from circuit_claims.spec.request import Request, Steer

_LOGIT_ROWS = 160
"""Enough for an efficient product, and few enough that the allocator reuses the memory."""


@dataclass
class _Work:
    """What happens at one layer. Features are numbered by `columns`, in order of first use."""

    columns: dict[int, int] = field(default_factory=dict)
    sets: list[tuple[int, int, int, float]] = field(default_factory=list)  # node, column, source, factor
    setters: list[tuple[int, int]] = field(default_factory=list)  # request, place in its edits
    steers: list[tuple[int, Steer]] = field(default_factory=list)
    reads: list[tuple[int, int, int]] = field(default_factory=list)  # node, column, place in the output

    def column(self, feature: int) -> int:
        return self.columns.setdefault(feature, len(self.columns))


class Batch:
    def __init__(self, engine: Engine, network: Network, requests: Sequence[Request]) -> None:
        self.engine, self.network, self.requests = engine, network, requests
        self.tree = Tree(engine.device)
        self._paths: dict[str, list[int]] = {}
        self._work: dict[int, _Work] = defaultdict(_Work)
        self._reads = 0
        self._ends = [self._plan(index, request) for index, request in enumerate(requests)]
        self._moved: dict[int, Tensor] = {}
        self._vectors: dict[Steer, Tensor] = {}
        self._joins = set(self.tree.join)
        self._top = max(request.top for request in requests)
        self._watched = torch.zeros(self._reads, device=engine.device)
        self._writes: list[tuple[int, Tensor, Tensor, Tensor]] = []  # layer, rows, amounts, decoder
        self._finals: list[Tensor] = []

    def _clean(self, prompt: str) -> list[int]:
        if prompt not in self._paths:
            self._paths[prompt] = self.tree.path(self.engine.vocabulary.prompt(prompt))
        return self._paths[prompt]

    def _plan(self, index: int, request: Request) -> int:
        """Adds a request's nodes and work, and returns its last node."""
        nodes = list(self._clean(request.prompt))
        assigned = self.engine.assignments(request)
        steers = [edit for edit in request.edits if isinstance(edit, Steer)]
        touched = {(position, layer) for position, (layer, _) in assigned}
        touched |= {(len(nodes) - 1, steer.layer) for steer in steers}
        first_layer = dict(sorted(touched, reverse=True))
        join = len(self.network.decoder.layers)
        for position in range(min(first_layer, default=len(nodes)), len(nodes)):
            join = min(join, first_layer.get(position, join))
            parent = nodes[position - 1] if position else -1
            nodes[position] = self.tree.edited(nodes[position], parent, join, request.attention == "frozen")
        for (position, (layer, feature)), (factor, source, place) in assigned.items():
            work, origin = self._work[layer], self._clean(source[0])[source[1]] if source else -1
            work.sets.append((nodes[position], work.column(feature), origin, factor))
            work.setters.append((index, place))
        for steer in steers:
            for prompt in steer.toward + steer.away:
                self._clean(prompt)
            self._work[steer.layer].steers.append((nodes[-1], steer))
        for watch in request.watch:
            for position in self.engine.vocabulary.positions(request.prompt, watch.position):
                for layer, feature in watch.features:
                    work = self._work[layer]
                    work.reads.append((nodes[position], work.column(feature), self._reads))
                    self._reads += 1
        return nodes[-1]

    def grow(self) -> None:
        """Computes the nodes that have been added since the last round."""
        if self.tree.computed < len(self.tree.token):
            self._round = Round(self.tree)
            tap = None if self._finals else self._tap
            final = self.network.run(self._round, tap, self.engine.dictionary.output_hook, self._joins)
            self._finals.append(final[self._round.rows(range(self._round.first, self.tree.computed))])

    def ask(self, queries: list[Query]) -> list[Step]:
        nodes = [[end := self._ends[q.request], *self.tree.path(q.tokens, end)][-1] for q in queries]
        self.grow()
        resid = torch.cat(self._finals)[torch.tensor(nodes, device=self.engine.device)]
        n = _LOGIT_ROWS if resid.device.type == "cpu" else 4 * _LOGIT_ROWS
        return [
            step
            for i in range(0, len(queries), n)
            for step in summarise(self.network.logits(resid[i : i + n]), queries[i : i + n], self._top)
        ]

    def _tap(self, layer: int, hooks: Hooks) -> Tensor | None:
        work = self._work.get(layer)
        if work and work.columns:
            self._edit(layer, work, hooks)
        writes = [w for w in self._writes if layer < w[0] + w[3].shape[1]]
        if not writes and not (work and work.steers):
            return None
        output = hooks[self.engine.dictionary.output_hook]
        delta = output.new_zeros(self._round.live(layer + 1), output.shape[1])
        for start, rows, amounts, W_dec in writes:
            delta[rows] += amounts @ W_dec[:, layer - start]
        if work and work.steers:
            vectors = {steer: self._direction(steer, output) for steer in {s for _, s in work.steers}}
            self._vectors |= vectors
            rows = self._round.rows([node for node, _ in work.steers])
            delta.index_add_(0, rows, torch.stack([vectors[steer] for _, steer in work.steers]))
        return delta

    def _edit(self, layer: int, work: _Work, hooks: Hooks) -> None:
        dictionary, features = self.engine.dictionary, list(work.columns)
        activations = dictionary.encoder(layer, features)(hooks[dictionary.input_hook])
        silent = self._round.positions[: len(activations)] < self.engine.checkpoint.silent_positions
        activations = activations.masked_fill(silent[:, None], 0)
        row = self.tree.layers[layer].row  # a node that joins here or later reads its twin's activations
        if work.reads:
            nodes, columns, places = self._columns(work.reads)
            self._watched[places] = activations[row[nodes], columns].float()
        if work.sets:
            nodes, columns, sources, factors = self._columns(work.sets)
            clean = activations[row[sources], columns]
            values = (factors * torch.where(sources < 0, 1, clean)).to(clean.dtype)
            edited = {node: i for i, node in enumerate(dict.fromkeys(entry[0] for entry in work.sets))}
            which = torch.tensor([edited[entry[0]] for entry in work.sets], device=nodes.device)
            amounts = activations.new_zeros(len(edited), len(features))
            amounts[which, columns] = values - activations[row[nodes], columns]
            W_dec = dictionary.decoder(self.network.decoder, layer, features)
            writes = W_dec.flatten(1).any(1)
            self._moved[layer] = differs(values, activations[row[nodes], columns]) & writes[columns]
            self._writes.append((layer, self._round.rows(list(edited)), amounts, W_dec))

    def _columns(self, entries: Sequence[tuple[Any, ...]]) -> list[Tensor]:
        return [torch.tensor(column, device=self.engine.device) for column in zip(*entries, strict=True)]

    def _direction(self, steer: Steer, output: Tensor) -> Tensor:
        toward, away = (
            output[self._round.rows([self._clean(prompt)[-1] for prompt in prompts])].float().mean(0)
            for prompts in (steer.toward, steer.away)
        )
        vector = toward - away
        if steer.norm is not None:
            vector = torch.nn.functional.normalize(vector, dim=0) * steer.norm
        return (vector * steer.scale).to(output.dtype)

    def idle_edits(self) -> list[tuple[int, ...]]:
        """For each request, once its prompt has run."""
        busy = {
            setter
            for layer, moved in self._moved.items()
            for setter, did in zip(self._work[layer].setters, moved.tolist(), strict=True)
            if did
        }
        steers = torch.stack([*self._vectors.values()]).any(1).tolist() if self._vectors else []
        pushing = {steer for steer, pushes in zip(self._vectors, steers, strict=True) if pushes}
        return [
            tuple(
                place
                for place, edit in enumerate(request.edits)
                if not (edit in pushing if isinstance(edit, Steer) else (index, place) in busy)
            )
            for index, request in enumerate(self.requests)
        ]

    def activations(self) -> list[dict[str, tuple[float, ...]]]:
        """For each request, once its prompt has run."""
        values = map(short, finite(self._watched.cpu()).tolist())
        positions = self.engine.vocabulary.positions
        return [
            {
                w.name: tuple(islice(values, len(w.features) * len(positions(request.prompt, w.position))))
                for w in request.watch
            }
            for request in self.requests
        ]
