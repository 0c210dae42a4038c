"""Attention over the tree, which the model's own blocks call through transformers' `AttentionInterface`."""

from collections.abc import Callable, Mapping
from math import ceil
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import AttentionInterface

from circuit_claims.engine.blocks import Blocks, Heads, in_blocks
from circuit_claims.engine.tree import ROOT, Round

ATTENTION = "circuit_claims_tree"
"""The `attn_implementation` with which to load a model for the fast engine."""
_PAIRS_WATCHED = 1 << 17
"""How many pairs of a query and its ancestor have their key gathered at a time, for a watch."""


class Settings(NamedTuple):
    scaling: float
    cap: float | None
    window: int | None


Look = Callable[[Float[Tensor, "row head d_head"], Float[Tensor, "row kv_head d_head"], Settings], None]
"""Sees a layer's queries and keys, as they are about to be multiplied."""


class TreeAttention:
    """One round's attention, planned once for all the layers that look equally far back."""

    def __init__(self, this_round: Round, looks: Mapping[int, Look]) -> None:
        self._round, self._looks = this_round, looks
        self._plans: dict[int, list[Blocks]] = {}

    def attend(
        self,
        layer: int,
        query: Float[Tensor, "row head d_head"],
        key: Float[Tensor, "row kv_head d_head"],
        value: Float[Tensor, "row kv_head d_head"],
        settings: Settings,
    ) -> Float[Tensor, "row head d_head"]:
        tree, table_rows = self._round.tree, self._round.table_rows(layer)
        keys, values = tree.keep(layer, "keys", key), tree.keep(layer, "values", value)
        if layer in self._looks:
            self._looks[layer](query, keys, settings)
        live, heads, _ = query.shape
        queries = tree.keep(layer, "queries", query) if tree.keeps_queries else query
        query_rows = (table_rows - (len(keys) - len(queries))).clamp_(min=0)
        kv_heads, sharing = key.shape[1], heads // key.shape[1]
        reach = min(settings.window or self._round.longest, self._round.longest)
        if reach not in self._plans:
            shape, is_fused = Heads(heads, kv_heads, reach), not settings.cap
            self._plans[reach] = list(in_blocks(self._round, shape, query.dtype, share_patterns=not is_fused))
        outputs = []
        for group in self._plans[reach]:
            if (remaining := live - group.first_row) <= 0:
                break
            blocks = slice(ceil(remaining / group.query_nodes.shape[1]))
            patterns = slice(group.patterns_so_far[blocks][-1])
            # The last block may hold rows that start later. Any query stands in for theirs, and is dropped.
            mixed = _mix(
                _by_key_head(queries, query_rows[group.query_nodes[patterns, :remaining]], kv_heads),
                _by_key_head(keys, table_rows[group.key_nodes[patterns]], kv_heads),
                _by_key_head(values, table_rows[group.value_nodes[blocks]], kv_heads),
                group.mask[patterns, :, : remaining * sharing],
                None if group.pattern_of_block is None else group.pattern_of_block[blocks],
                settings,
            )
            by_row = mixed.unflatten(2, (-1, sharing)).transpose(1, 2)
            outputs.append(by_row.reshape(-1, *query.shape[1:])[:remaining])
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def attention_to(
    this_round: Round, layer: int, watched: NDArray[Any], query: Tensor, keys: Tensor, settings: Settings
) -> Float[Tensor, " watched"]:
    """How much each `node` attends with its head `index` to positions from `to` up to `to_stop`. First round only."""
    upload, rows, twin = this_round.upload, this_round.table_rows(layer), this_round.twin
    longest = int(watched["position"].max()) + 1
    reach = min(settings.window or longest, longest)
    together, shares = max(1, _PAIRS_WATCHED // reach), []
    for some in np.split(watched, range(together, len(watched), together)):
        nodes = np.where(this_round.frozen[some["node"]], twin[some["node"]], some["node"])
        ancestors, heads = this_round.ancestors(nodes, reach), upload(some["index"])
        kv_heads = heads // (query.shape[1] // keys.shape[1])
        seen = keys[rows[upload(ancestors)], kv_heads[:, None]]
        scores = (seen @ query[rows[upload(nodes)], heads, :, None])[..., 0] * settings.scaling
        if settings.cap:
            scores = soft_cap(scores, settings.cap)
        pattern = scores.masked_fill(upload(ancestors == ROOT), -torch.inf).softmax(-1, dtype=torch.float32)
        positions = some["position"][:, None] - np.arange(reach)
        wanted = (positions >= some["to"][:, None]) & (positions < some["to_stop"][:, None])
        shares.append((pattern * upload(wanted)).sum(1))
    return torch.cat(shares)


def _by_key_head(
    table: Float[Tensor, "row head d_head"], rows: Int[Tensor, "block row"], kv_heads: int
) -> Float[Tensor, "block kv_head n d_head"]:
    """Those rows, in one copy. Heads that share a key become further queries, so that no key is repeated."""
    wanted = rows[:, None] * kv_heads + torch.arange(kv_heads, device=rows.device)[:, None]
    gathered = table.reshape(len(table) * kv_heads, -1).index_select(0, wanted.flatten())
    return gathered.view(len(rows), kv_heads, -1, table.shape[2])


def _mix(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    pattern_of_block: Tensor | None,
    settings: Settings,
) -> Tensor:
    if not settings.cap:
        return nn.functional.scaled_dot_product_attention(query, key, value, mask, scale=settings.scaling)
    scores = soft_cap((query @ key.mT).mul_(settings.scaling), settings.cap)  # which no fused kernel does
    patterns = scores.add_(mask).softmax(-1, dtype=torch.float32).to(value.dtype)
    return (patterns if pattern_of_block is None else patterns.index_select(0, pattern_of_block)) @ value


def soft_cap(scores: Tensor, cap: float) -> Tensor:
    """Overwrites `scores`."""
    squashed = scores.div_(cap).tanh_()
    # tanh's gradient needs its output.
    return squashed * cap if squashed.requires_grad else squashed.mul_(cap)


def _gpt2_scaling(module: Any) -> float:
    """In transformers 4, GPT-2 leaves this to the attention function."""
    scaling: float = module.head_dim**-0.5 if module.scale_attn_weights else 1.0
    return scaling / int(module.layer_idx + 1) if module.scale_attn_by_inverse_layer_idx else scaling


def _attention(
    module: Any,
    query: Float[Tensor, "1 head row d_head"],
    key: Float[Tensor, "1 kv_head row d_head"],
    value: Float[Tensor, "1 kv_head row d_head"],
    attention_mask: None,
    *,
    tree_attention: TreeAttention,
    scaling: float | None = None,
    softcap: float | None = None,
    sliding_window: int | None = None,
    **_: object,
) -> tuple[Float[Tensor, "1 row head d_head"], None]:
    settings = Settings(scaling or _gpt2_scaling(module), softcap, sliding_window)
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    return tree_attention.attend(module.layer_idx, query, key, value, settings)[None], None


AttentionInterface.register(ATTENTION, _attention)
