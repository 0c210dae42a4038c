"""Reads a dictionary's features at one site, and adds their edits at another.

Clean prompts, donors and edited tokens go through the layers together. An edit needs only activations of
its own layer, which are known by the time that it is applied, so one pass serves all of them.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float, Int
from numpy.typing import NDArray
from torch import Tensor

from circuit_claims.engine.edits.activations import Dense
from circuit_claims.engine.edits.idle import Effects
from circuit_claims.engine.edits.operations import Operations
from circuit_claims.engine.forward.network import Network
from circuit_claims.engine.plan.layout import Plan
from circuit_claims.engine.plan.round import Round
from circuit_claims.engine.plan.runs import Of, Operation, Table
from circuit_claims.engine.plan.tree import Nodes
from circuit_claims.models.anatomy import numbered
from circuit_claims.models.dictionary import Dictionary


def value_bias(network: Network, layer: int, with_norm: bool) -> Float[Tensor, " d_heads"]:
    """What each head's output holds whatever it attends to, and TransformerLens's `fold_value_biases` takes out."""
    W_V, b_V = network.reading_weights(numbered("v", layer))
    bias = torch.zeros_like(W_V[:, 0]) if b_V is None else b_V
    name = network.architecture.before_attention if with_norm else None
    if name and (b_norm := getattr(network.blocks[layer].get_submodule(name), "bias", None)) is not None:
        bias = bias + b_norm @ W_V
    return bias.repeat_interleave(network.anatomy.heads("z", layer) // len(bias), 0).flatten()


def encoded(
    dictionary: Dictionary,
    output: int,
    features: Sequence[int],
    inputs: Float[Tensor, "row d_in"],
    positions: Int[Tensor, " row"],
) -> Float[Tensor, "row feature 1"]:
    """The activations of some features that write to `output`."""
    activations = dictionary.encoder(dictionary.layer_writing(output), features)(inputs)
    return activations.masked_fill(positions[:, None] < dictionary.silent_positions, 0)[..., None]


@dataclass
class Write:
    """One layer's edits. A cross-layer feature goes on writing in the layers after it."""

    layer: int
    entries: Table
    """In the order of their nodes."""
    gains: Float[Tensor, " entry"]
    """How much of its feature's decoder row each adds."""
    columns: Nodes
    W_dec: Float[Tensor, "column span d_model"]

    def add_to(self, seen: Dense, layer: int, chosen: NDArray[np.bool_] | None = None) -> None:
        is_new_node = np.diff(self.entries["node"], prepend=-1) != 0
        nodes, gains = self.entries["node"][is_new_node], self.gains
        places = seen.upload(is_new_node.cumsum() - 1), seen.upload(self.columns)
        gains = gains if chosen is None else gains * seen.upload(chosen)
        amounts = gains.new_zeros(len(nodes), len(self.W_dec)).index_put_(places, gains)
        added = amounts @ self.W_dec[:, layer - self.layer]
        seen.table = seen.table.index_add(0, seen.rows(nodes), added.view(-1, *seen.table.shape[1:]))


class Features:
    def __init__(self, network: Network, plan: Plan, effects: Effects) -> None:
        self._network, self._dictionary, self._effects = network, plan.dictionary, effects
        self._operations, self._tree = Operations(plan), plan.tree
        watched = plan.watched[plan.watched["of"] == Of.FEATURES]
        read = {
            site: [watched["index"][watched["site"] == site]] for site in np.unique(watched["site"]).tolist()
        }
        for (of, site), entries in (*plan.edited.items(), *plan.lasting.items()):
            if of == Of.FEATURES:
                read.setdefault(site, []).append(entries["index"])
        self.ids: dict[int, Nodes] = {site: np.unique(np.concatenate(ids)) for site, ids in read.items()}
        """Those that are read in each layer, in order, by the site that the layer writes."""

    def encode(
        self, this_round: Round, output: int, site: int, inputs: Float[Tensor, "row d_in"], keep: bool
    ) -> Dense:
        """The features that write to `output`, from the `site` that they read."""
        positions = this_round.positions[this_round.live(this_round.layer_with_rows_of(site))]
        table = encoded(self._dictionary, output, self.ids[output].tolist(), inputs, positions)
        return Dense(this_round, site, self._tree.keep(("features", output), table) if keep else table)

    def edit(self, output: int, entries: Table, seen: Dense, inputs: Float[Tensor, "row d_in"]) -> Write:
        """Each edited node gains (wanted - current) of its feature's decoder row."""
        dictionary, ids, layer = self._dictionary, self.ids[output], self._dictionary.layer_writing(output)
        columns = ids.searchsorted(entries["index"])
        current = seen.at(entries["node"], columns)
        if (adding := entries["operation"] == Operation.ADD).any():  # exactly that much, whatever is there
            current = current.masked_fill(seen.upload(adding[:, None]), 0)
        wanted, flags = self._operations.apply(entries, columns, current, seen)
        gains = wanted - current
        if (scale := dictionary.coding(layer).output_scale(inputs)) is not None:
            gains = gains * scale[seen.own_rows(entries["node"])]

        is_written = np.bincount(columns, minlength=len(ids)) > 0
        W_dec = dictionary.decoder(self._network.decoder, layer, ids[is_written].tolist())
        columns = (is_written.cumsum() - 1)[columns]
        counts = W_dec.flatten(1).any(1)[seen.upload(columns)] & seen.upload(~entries["overwritten"])
        self._effects.note(entries, flags & counts)
        return Write(layer, entries, gains[:, 0], columns, W_dec)
