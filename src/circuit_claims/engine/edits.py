"""The taps that carry out a plan: they read features, and add edits to the MLPs' outputs.

Clean prompts, donors and edited tokens go through the layers together. An edit needs only activations of
its own layer, which are known by the time that it is applied, so one pass serves all of them. Nothing here
waits for the device until the pass is over.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from circuit_claims.engine.base import Engine, differs
from circuit_claims.engine.network import Network, Site, Tap, in_turn
from circuit_claims.engine.plan import NO_SOURCE, Plan
from circuit_claims.engine.tree import Nodes, Round
from circuit_claims.spec.request import Feature, Steer


class Mask(NamedTuple):
    """Multiplies what any edit adds through each of these features. Other features keep a weight of one."""

    features: Sequence[Feature]
    weights: Float[Tensor, " feature"]


class _Write(NamedTuple):
    """One layer's edits. A cross-layer feature goes on writing in the layers after it."""

    layer: int
    rows: Int[Tensor, " node"]
    amounts: Float[Tensor, "node feature"]
    W_dec: Float[Tensor, "feature span d_model"]


class _Effect(NamedTuple):
    """For some entries of the plan's `sets`: whether each wrote anything; whether it left the clean value."""

    entries: Nodes
    wrote: Bool[Tensor, " entry"]
    departed: Bool[Tensor, " entry"]


class Edits:
    """For the first round, which holds the prompts: its rows are then the rows of the layers' tables too."""

    def __init__(
        self, engine: Engine, network: Network, plan: Plan, this_round: Round, mask: Mask | None = None
    ) -> None:
        self._dictionary, self._network, self._plan = engine.dictionary, network, plan
        self._round, self._mask = this_round, mask
        self._silent = (this_round.positions < engine.checkpoint.silent_positions)[:, None]
        self.watched = torch.zeros(len(plan.reads), device=engine.device)
        self._writes: list[_Write] = []
        self._effects: list[_Effect] = []
        self._vectors: dict[Steer, Tensor] = {}

    def taps(self) -> dict[Site, Tap]:
        dictionary, plan = self._dictionary, self._plan
        edited = set(np.unique(plan.sets["layer"]).tolist())
        read = edited.union(np.unique(plan.reads["layer"]).tolist())
        written = {later for layer in edited for later in dictionary.layers_written(layer)}
        taps: dict[Site, list[Tap]] = defaultdict(list)
        for layer in read:
            taps[Site(layer, dictionary.input_hook)].append(partial(self._encode, layer))
        for layer in written:
            taps[Site(layer, dictionary.output_hook)].append(partial(self._write, layer))
        for layer in {steering.steer.layer for steering in plan.steerings}:
            taps[Site(layer, plan.steered_hook)].append(partial(self._steer, layer))
        return {site: partial(in_turn, some) for site, some in taps.items()}

    def _encode(self, layer: int, inputs: Float[Tensor, "row d_in"]) -> None:
        plan, upload = self._plan, self._round.upload
        watching, setting = (np.flatnonzero(table["layer"] == layer) for table in (plan.reads, plan.sets))
        reads = plan.reads[watching]
        features = np.union1d(reads["feature"], plan.sets["feature"][setting])
        activations = self._dictionary.encoder(layer, features.tolist())(inputs)
        activations = activations.masked_fill(self._silent[: len(inputs)], 0)
        if len(watching):
            columns = upload(features.searchsorted(reads["feature"]))
            self.watched[upload(watching)] = self._at(layer, activations, reads["node"], columns).float()
        if len(setting):
            self._set(layer, setting, features, activations, inputs)

    def _at(self, layer: int, activations: Tensor, nodes: Nodes, columns: Tensor) -> Tensor:
        """A node that has not started yet reads its twin's."""
        rows = self._round.table_rows(Site(layer, self._dictionary.input_hook).start)
        return activations[rows[self._round.upload(nodes)], columns]

    def _set(self, layer: int, entries: Nodes, features: Nodes, activations: Tensor, inputs: Tensor) -> None:
        """Works out what each edited node gains: (value - current) of each feature's decoder row."""
        sets, upload = self._plan.sets[entries], self._round.upload
        columns = upload(features.searchsorted(sets["feature"]))
        current, clean, source = (
            self._at(layer, activations, nodes, columns)
            for nodes in (sets["node"], self._round.twin[sets["node"]], sets["source"])
        )
        source = torch.where(upload(sets["source"] == NO_SOURCE), 1, source)
        with np.errstate(over="ignore"):  # the infinity is reported when it reaches the logits
            factors = sets["factor"].astype(np.float32)
        values = (upload(factors) * source).to(current.dtype)

        nodes, node_of_entry = np.unique(sets["node"], return_inverse=True)
        written, feature_of_entry = np.unique(sets["feature"], return_inverse=True)
        cells = upload(node_of_entry), upload(feature_of_entry)
        amounts = current.new_zeros(len(nodes), len(written)).index_put_(cells, values - current)
        if self._mask:
            amounts = (amounts * self._weights(self._mask, layer, written.tolist())).to(amounts.dtype)
        if (scale := self._dictionary.coding(layer).output_scale(inputs)) is not None:
            amounts = amounts * scale[self._round.rows(nodes)]
        W_dec = self._dictionary.decoder(self._network.decoder, layer, written.tolist())
        self._writes.append(_Write(layer, self._round.rows(nodes), amounts, W_dec))

        can_write = W_dec.flatten(1).any(1)[cells[1]]
        wrote, departed = (differs(values, other) & can_write for other in (current, clean))
        self._effects.append(_Effect(entries, wrote, departed))

    def _weights(self, mask: Mask, layer: int, features: Sequence[int]) -> Float[Tensor, " feature"]:
        place = {feature: place for place, feature in enumerate(mask.features)}
        then_one = torch.nn.functional.pad(mask.weights.to(self._round.tree.device), (0, 1), value=1)
        return then_one[self._round.upload(np.array([place.get((layer, i), -1) for i in features]))]

    def _write(self, layer: int, output: Float[Tensor, "row d_model"]) -> Float[Tensor, "row d_model"]:
        added = torch.zeros_like(output)
        for write in self._writes:
            added.index_add_(0, write.rows, write.amounts @ write.W_dec[:, layer - write.layer])
        self._writes = [w for w in self._writes if layer + 1 in self._dictionary.layers_written(w.layer)]
        return output + added

    def _steer(self, layer: int, output: Float[Tensor, "row d_model"]) -> Float[Tensor, "row d_model"]:
        steerings = [steering for steering in self._plan.steerings if steering.steer.layer == layer]
        for steer in {steering.steer for steering in steerings}:
            self._vectors[steer] = self._vector(steer, output)
        vectors = torch.stack([self._vectors[steering.steer] for steering in steerings])
        return output.index_add(0, self._round.rows([steering.node for steering in steerings]), vectors)

    def _vector(self, steer: Steer, output: Float[Tensor, "row d_model"]) -> Float[Tensor, " d_model"]:
        def mean(prompts: Sequence[str]) -> Tensor:
            # Sorted, so that the same prompts in another order leave no rounding for `norm` to magnify.
            ends = sorted(self._plan.clean(prompt)[-1] for prompt in prompts)
            return output[self._round.rows(ends)].float().mean(0)

        vector = mean(steer.toward) - mean(steer.away)
        if steer.norm is not None:
            vector = torch.nn.functional.normalize(vector, dim=0) * steer.norm
        return (vector * steer.scale).to(output.dtype)

    def effective(self) -> set[tuple[int, int]]:
        """Each edit that changed something, as its request's place in the batch and its own in the request."""
        sets = self._plan.sets
        wrote, departed = np.zeros((2, len(sets)), dtype=bool)
        if self._effects:
            entries = np.concatenate([effect.entries for effect in self._effects])
            wrote[entries] = torch.cat([effect.wrote for effect in self._effects]).cpu().numpy()
            departed[entries] = torch.cat([effect.departed for effect in self._effects]).cpu().numpy()
        pushes = torch.stack([*self._vectors.values()]).any(1).tolist() if self._vectors else []
        is_push = dict(zip(self._vectors, pushes, strict=True))
        steerings = [steering for steering in self._plan.steerings if is_push[steering.steer]]

        # Below the layer at which a request first leaves the clean run, its nodes differ from their twins
        # only by rounding. An edit that undoes that rounding has done nothing.
        first_change = np.full(len(self._plan.ends), np.inf)
        np.minimum.at(first_change, sets["request"][departed], sets["layer"][departed])
        for steering in steerings:
            first_change[steering.request] = min(first_change[steering.request], steering.steer.layer)
        real = sets[np.where(sets["layer"] > first_change[sets["request"]], wrote, departed)]
        of_features = zip(real["request"].tolist(), real["edit"].tolist(), strict=True)
        return {*of_features, *((steering.request, steering.edit) for steering in steerings)}
