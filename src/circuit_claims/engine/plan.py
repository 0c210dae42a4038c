"""Lays a batch of requests out on the tree, and lists as arrays what is to be read and written there."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from circuit_claims.engine.base import Engine
from circuit_claims.engine.network import Site
from circuit_claims.engine.tree import ROOT, Tree
from circuit_claims.models.architectures import OUTPUT_HOOKS
from circuit_claims.spec.request import Request, Steer

NO_SOURCE = -1
_READ = np.dtype([("layer", int), ("feature", int), ("node", int)])
_SET = np.dtype([*_READ.descr, ("source", int), ("factor", float), ("request", int), ("edit", int)])


class Steering(NamedTuple):
    steer: Steer
    node: int
    request: int
    edit: int


class Plan:
    """Each entry of `sets` makes a feature at a node `factor`, times its activation at the node `source`.

    `reads` are the watched features, in the order in which requests list them. `ends` are the prompts' last
    nodes. `request` is a place in the batch, and `edit` a place in that request's edits.
    """

    def __init__(self, engine: Engine, requests: Sequence[Request]) -> None:
        self._engine = engine
        self.tree = Tree(engine.device)
        written = engine.dictionary.output_hook
        self.steered_hook = written if written in OUTPUT_HOOKS else "hook_mlp_out"
        self.ends: list[int] = []
        self.steerings: list[Steering] = []
        self._paths: dict[str, list[int]] = {}
        self._sets: list[tuple[float, ...]] = []
        self._reads: list[tuple[int, ...]] = []
        for index, request in enumerate(requests):
            self._add(index, request)
        self.sets, self.reads = np.array(self._sets, dtype=_SET), np.array(self._reads, dtype=_READ)

    def clean(self, prompt: str) -> list[int]:
        """The nodes of the prompt without edits."""
        if prompt not in self._paths:
            self._paths[prompt] = self.tree.path(self._engine.vocabulary.prompt(prompt))
        return self._paths[prompt]

    def _add(self, index: int, request: Request) -> None:
        assigned = self._engine.assignments(request)
        steers = {place: edit for place, edit in enumerate(request.edits) if isinstance(edit, Steer)}
        last = len(self.clean(request.prompt)) - 1
        hook = self._engine.dictionary.output_hook
        starts = {(position, Site(layer, hook).start) for position, (layer, _) in assigned}
        nodes = self._edited_path(request, starts | {(last, steer.layer + 1) for steer in steers.values()})
        self.ends.append(nodes[-1])
        for (position, (layer, feature)), (factor, source, place) in assigned.items():
            origin = self.clean(source.prompt)[source.position] if source else NO_SOURCE
            self._sets.append((layer, feature, nodes[position], origin, factor, index, place))
        for place, steer in steers.items():
            for prompt in steer.toward + steer.away:
                self.clean(prompt)
            self.steerings.append(Steering(steer, nodes[-1], index, place))
        for watch in request.watch:
            for position in self._engine.vocabulary.positions(request.prompt, watch.position):
                self._reads += [(layer, feature, nodes[position]) for layer, feature in watch.features]

    def _edited_path(self, request: Request, written: set[tuple[int, int]]) -> list[int]:
        """The prompt's nodes, given each position and layer that is written. They are clean up to the first."""
        nodes = self.clean(request.prompt)
        if not written:
            return nodes
        lowest_layer = dict(sorted(written, reverse=True))  # by position: of equal keys, the last stays
        first = min(lowest_layer)
        path, layer = nodes[:first], lowest_layer[first]
        for position in range(first, len(nodes)):
            layer = min(layer, lowest_layer.get(position, layer))  # attention brings earlier tokens' edits
            parent = path[-1] if path else ROOT
            path.append(self.tree.edited(nodes[position], parent, layer, request.attention == "frozen"))
        return path
