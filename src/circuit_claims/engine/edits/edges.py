"""Edits along edges: a sender's change is added to a receiver's input, before its norm, and to nothing else.

Direct effects, path patching and circuits are all this. A *path* holds the changes that are on their way to one list
of receivers at one node.
"""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import embedding_bag

from circuit_claims.engine.edits.activations import Dense
from circuit_claims.engine.edits.idle import Effects
from circuit_claims.engine.edits.operations import Operations, in_turns
from circuit_claims.engine.forward.network import Network
from circuit_claims.engine.plan.layout import Plan
from circuit_claims.engine.plan.round import Round
from circuit_claims.engine.plan.runs import EVERY_HEAD, NO_ENTRIES, Table, distinct
from circuit_claims.engine.plan.tree import Nodes
from circuit_claims.models.anatomy import kind_of, layer_of, numbered

Rows = Float[Tensor, "row width"]


class Edges:
    """For one round. `sent` are its entries, by sender."""

    def __init__(
        self, network: Network, plan: Plan, effects: Effects, this_round: Round, sent: Mapping[int, Table]
    ) -> None:
        self._network, self._plan, self._effects, self._round = network, plan, effects, this_round
        self._sent, self._anatomy = sent, plan.anatomy
        entries = np.concatenate([NO_ENTRIES, *sent.values()])
        first, of_entry = distinct(entries["into"], entries["through_mlps"], entries["node"])
        self._paths = entries[first]
        self._path_of = dict(
            zip(sent, np.split(of_entry, np.cumsum([*map(len, sent.values())])), strict=False)
        )
        self._changes = torch.zeros(len(first), self._anatomy.width("resid_pre", 0), device=plan.tree.device)
        self._on_the_way: list[tuple[int, Nodes, Tensor]] = []
        """Changes that the stream would not hold yet: from which site on it does, and their paths."""
        self._entering: Dense | None = None

        self._receiving: dict[int, list[tuple[Nodes, int]]] = defaultdict(list)
        """By site: some paths, and the head that they reach."""
        lists, starts = np.unique(self._paths["into"], return_index=True)
        for into, paths in zip(lists.tolist(), np.split(np.arange(len(first)), starts[1:]), strict=False):
            for site, head in plan.runs.receivers[into]:
                self._receiving[site].append((paths, head))
        self._passing = self._mlps_on_the_way()

    def _mlps_on_the_way(self) -> dict[int, Nodes]:
        """By `mlp_in`, the paths whose changes it passes on."""
        if not self._paths["through_mlps"].any():
            return {}
        since = np.full(len(self._paths), self._anatomy.logits)
        for site, paths in self._path_of.items():
            since[paths] = np.minimum(since[paths], self._anatomy.arrival(site))
        until = np.where(self._paths["through_mlps"], self._plan.runs.receiver_at(-1, self._paths["into"]), 0)
        mlps = (numbered("mlp_in", layer) for layer in range(self._anatomy.depth))
        return {site: paths for site in mlps if len(paths := np.flatnonzero((since < site) & (site < until)))}

    @property
    def sites(self) -> set[int]:
        """Where it needs a hook."""
        streams = (
            numbered("resid_pre", layer_of(site)) for site in self._receiving if kind_of(site) in "qkv"
        )
        return {*self._sent, *self._receiving, *self._passing, *streams}

    def send(self, seen: Dense) -> None:
        """Once the site's own edits are made."""
        if kind_of(seen.site) == "resid_pre":
            self._entering = seen
        if (entries := self._sent.get(seen.site)) is None:
            return
        edges, of_entry = distinct(entries["node"], entries["into"], entries["index"], entries["sign"] < 0)
        first = edges
        if len(edges) == len(
            entries
        ):  # no two edits share an edge, so each gives all its receivers one change
            first, of_entry = distinct(entries["node"], entries["place"], entries["index"])
        change = self._changes_at(seen, entries, first, of_entry)
        if is_z := kind_of(seen.site) == "z":
            weights = self._network.writing_weights(layer_of(seen.site))
            change = self._by_head(change, entries["index"][first], weights).float()
        edges = edges[self._path_of[seen.site][edges].argsort(kind="stable")]
        paths, offsets = np.unique(self._path_of[seen.site][edges], return_index=True)
        signs = seen.upload(entries["sign"][edges].astype(np.float32))
        change = embedding_bag(
            seen.upload(of_entry[edges]), change, seen.upload(offsets), mode="sum", per_sample_weights=signs
        )
        if is_z and self._network.architecture.after_attention:
            change = self._through_the_norm(seen, paths, change)
        self._on_the_way.append((self._anatomy.arrival(seen.site), paths, change))

    def _changes_at(self, seen: Dense, entries: Table, first: Nodes, of_entry: Nodes) -> Rows:
        """What the edits would do to the sender, with a row for each of the `first` entries."""
        before = seen.at(entries["node"][first], entries["index"][first])
        after, operations = before, Operations(self._plan)
        for places in in_turns(entries):
            changed, one, of_place = np.unique(of_entry[places], return_index=True, return_inverse=True)
            some, rows = entries.take(places), seen.upload(changed)
            values, flags = operations.apply(some[one], some["index"][one], after[rows], seen)
            after = after.index_put((rows,), values)
            spreads = self._plan.runs.receiver_at(0, some["into"]) < self._anatomy.logits
            self._effects.note(some, flags[:, seen.upload(of_place)], spreads)
        return after.float() - before.float()

    def _through_the_norm(self, z: Dense, paths: Nodes, change: Rows) -> Rows:
        """Where a norm follows attention, all of a path's heads go through it together."""
        network, layer = self._network, layer_of(z.site)
        nodes, of_path = np.unique(self._paths["node"][paths], return_inverse=True)
        before = network.attention_out(layer, z.table[z.rows(nodes)].flatten(1)).float()[z.upload(of_path)]
        return network.after_attention(layer, before + change) - network.after_attention(layer, before)

    def _by_head(self, x: Rows, heads: Nodes, weights: Float[Tensor, "head width output"]) -> Rows:
        """Each row times its own head's matrix."""
        products = weights.new_empty(len(x), weights.shape[-1])
        for head in np.unique(heads).tolist():
            rows = self._round.upload(np.flatnonzero(heads == head))
            products[rows] = x[rows].to(weights.dtype) @ weights[head]
        return products

    def receive(self, seen: Dense) -> None:
        """Before the site's own edits are made."""
        if (site := seen.site) not in self._receiving and site not in self._passing:
            return
        for arrival, paths, change in self._on_the_way:
            if arrival < site:
                self._changes.index_add_(0, seen.upload(paths), change)
        self._on_the_way = [each for each in self._on_the_way if each[0] >= site]
        unchanged = seen.table[:, 0]
        if reached := self._receiving.get(site):
            paths = np.concatenate([some for some, _ in reached])
            self._add(seen, paths, np.concatenate([np.full(len(some), head) for some, head in reached]))
        if site in self._passing:
            self._through_the_mlp(seen, unchanged, self._passing[site])

    def _add(self, seen: Dense, paths: Nodes, heads: Nodes) -> None:
        upload, is_shared = seen.upload, heads == EVERY_HEAD
        nodes, of_path = np.unique(self._paths["node"][paths], return_inverse=True)

        def plus(inputs: Tensor, rows: Nodes, chosen: Table) -> Tensor:
            return inputs.index_add_(0, upload(rows), self._changes[upload(paths[chosen])])

        if kind_of(seen.site) not in "qkv":
            inputs = plus(seen.at(nodes, np.zeros_like(nodes)).float(), of_path, is_shared)
            seen.put(nodes, np.zeros_like(nodes), inputs.to(seen.table.dtype))
            return
        assert self._entering is not None
        network, layer, dtype = self._network, layer_of(seen.site), seen.table.dtype
        inputs = plus(self._entering.at(nodes, np.zeros_like(nodes)).float(), of_path[is_shared], is_shared)
        if len(whole := np.unique(of_path[is_shared])):
            projected = network.project(seen.site, inputs[upload(whole)].to(dtype))
            seen.table = seen.table.index_put((seen.rows(nodes[whole]),), projected)
        if not is_shared.all():
            first, of_single = distinct(of_path[~is_shared], heads[~is_shared])
            places, heads = of_path[~is_shared][first], heads[~is_shared][first]
            normalized = network.before_attention(
                layer, plus(inputs[upload(places)], of_single, ~is_shared).to(dtype)
            )
            weights, bias = network.reading_weights(seen.site)
            projected = self._by_head(normalized, heads, weights)
            seen.put(nodes[places], heads, projected if bias is None else projected + bias[upload(heads)])

    def _through_the_mlp(self, seen: Dense, stream: Rows, paths: Nodes) -> None:
        """Nodes that have not started share their original's stream, and so what the MLP makes of it unchanged."""
        nodes, layer = self._paths["node"][paths], layer_of(seen.site)
        inputs, of_path = np.unique(self._round.stand_ins(nodes, layer), return_inverse=True)
        before, rows, places = stream[seen.rows(inputs)], seen.upload(of_path), seen.upload(paths)
        after = (before[rows] + self._changes[places]).to(stream.dtype)
        added = self._network.mlp(layer, after).float() - self._network.mlp(layer, before).float()[rows]
        self._changes.index_add_(0, places, added)
