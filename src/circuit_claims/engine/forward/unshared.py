"""Linear attention, whose state cannot branch as the tree does. Each sequence goes through such a module whole."""

from collections.abc import Callable

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from circuit_claims.engine.plan.round import Round

_TOKENS_AT_A_TIME = 1 << 12


def unshared(
    module: Callable[[Tensor], Tensor],
    this_round: Round,
    layer: int,
    hidden_states: Float[Tensor, "1 row d_model"],
    **_: object,
) -> Float[Tensor, "1 row d_model"]:
    """What a causal module gives at the rows that have started, given all the tokens before each."""
    inputs, table_rows = (
        this_round.tree.keep(("inputs", layer), hidden_states[0]),
        this_round.table_rows(layer),
    )
    nodes = this_round.nodes[this_round.live(layer)]
    if not len(nodes):
        return hidden_states
    ends = np.setdiff1d(nodes, this_round.parent[nodes])
    ends = ends[np.argsort(-this_round.position[ends], kind="stable")]
    outputs, to_do = torch.zeros_like(hidden_states[0]), np.zeros(len(this_round.position), bool)
    to_do[nodes] = True
    while len(ends):
        length = int(this_round.position[ends[0]]) + 1
        some, ends = np.split(ends, [max(1, _TOKENS_AT_A_TIME // length)])
        # A shorter sequence is padded with its own last token, on which nothing before depends.
        back = (this_round.position[some, None] - np.arange(length)).clip(0)
        sequences = np.take_along_axis(this_round.ancestors(some, length), back, 1)
        mixed = module(inputs[table_rows[this_round.upload(sequences)]]).flatten(0, 1)
        found, places = np.unique(sequences, return_index=True)
        found, places = found[to_do[found]], places[to_do[found]]
        outputs = outputs.index_put((this_round.rows(found, layer),), mixed[this_round.upload(places)])
        to_do[found] = False
    return outputs[None]
