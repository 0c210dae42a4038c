"""Attention over the tree, which the model's own blocks call through transformers' `AttentionInterface`.

Queries go in blocks of neighbouring rows. Each block gathers the keys that any of its queries may see, and
a mask tells them apart. As many blocks as memory allows go through one call.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import AttentionInterface

from circuit_claims.engine.tree import ROOT, Nodes, Round

ATTENTION = "circuit_claims_tree"
"""The `attn_implementation` with which to load a model for the fast engine."""
_FEWEST_QUERIES, _MOST_QUERIES = 16, 128
"""In a block. Its queries mostly have keys of their own, so it is about as long as what they share: a prompt."""
_ALIGNMENT = 8
"""CUDA's fused kernel would copy, at every layer, a mask whose width is no multiple of this."""
_PAIRS_PLANNED = 1 << 20
"""How many pairs of a query and its ancestor are listed at a time."""
_PAIRS_WATCHED = 1 << 17
"""How many such pairs have their key gathered at a time, for a watch."""
_CPU_SCORES, _GPU_SCORES = 1 << 20, 1 << 26
"""How many attention scores one call computes: what stays in a CPU's cache; a full batch's on a GPU."""


class Settings(NamedTuple):
    scaling: float
    cap: float | None
    window: int | None


Look = Callable[[Float[Tensor, "row head d_head"], Float[Tensor, "row kv_head d_head"], Settings], None]
"""Sees a layer's queries and keys, as they are about to be multiplied."""


class _Columns(NamedTuple):
    """What each block attends to. A block with fewer columns than the widest is padded with unseen ones."""

    keys: Nodes
    values: Nodes
    seen: NDArray[np.bool_]
    widths: NDArray[np.int64]


class _Group(NamedTuple):
    """Consecutive blocks that go through one call."""

    first_row: int
    query_nodes: Int[Tensor, "block query"]
    key_nodes: Int[Tensor, "block column"]
    value_nodes: Int[Tensor, "block column"]
    mask: Float[Tensor, "block 1 query column"]
    """With each query listed once for each of the heads that share a key."""


class TreeAttention:
    """One round's attention, planned once for all the layers that look equally far back."""

    def __init__(self, this_round: Round, looks: Mapping[int, Look]) -> None:
        self._round, self._looks = this_round, looks
        self._longest = int(this_round.position[this_round.nodes].max()) + 1
        self._block = min(_MOST_QUERIES, max(_FEWEST_QUERIES, 1 << self._longest.bit_length()))
        self._plans: dict[int, list[_Group]] = {}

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
        reach = min(settings.window or self._longest, self._longest)
        if reach not in self._plans:
            self._plans[reach] = list(self._plan(reach, heads, sharing, query.dtype))
        outputs = []
        for group in self._plans[reach]:
            if (remaining := live - group.first_row) <= 0:
                break
            blocks = slice((remaining + self._block - 1) // self._block)
            # The last block may hold rows that start later. Any query stands in for theirs, and is dropped.
            mixed = _mix(
                _by_key_head(queries, query_rows[group.query_nodes[blocks, :remaining]], kv_heads),
                _by_key_head(keys, table_rows[group.key_nodes[blocks]], kv_heads),
                _by_key_head(values, table_rows[group.value_nodes[blocks]], kv_heads),
                group.mask[blocks, :, : remaining * sharing],
                settings,
            )
            by_row = mixed.unflatten(2, (-1, sharing)).transpose(1, 2)
            outputs.append(by_row.reshape(-1, *query.shape[1:])[:remaining])
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    def _plan(self, reach: int, heads: int, sharing: int, dtype: torch.dtype) -> Iterator[_Group]:
        this_round = self._round
        size = min(self._block, len(this_round.nodes))
        blocks = np.pad(this_round.nodes, (0, -len(this_round.nodes) % size), mode="edge").reshape(-1, size)
        query_nodes = this_round.upload(np.where(this_round.frozen[blocks], this_round.twin[blocks], blocks))
        budget = _CPU_SCORES if query_nodes.device.type == "cpu" else _GPU_SCORES
        planned_together = max(1, _PAIRS_PLANNED // (size * reach))
        for first in range(0, len(blocks), planned_together):
            some = slice(first, first + planned_together)
            columns = self._columns(blocks[some], reach)
            run_together = max(1, budget // (heads * columns.seen[0].size))
            for offset in range(0, len(columns.seen), run_together):
                group = slice(offset, offset + run_together)
                width = columns.widths[group].max()
                seen = this_round.upload(columns.seen[group, None, :, :width])
                yield _Group(
                    first_row=(first + offset) * size,
                    query_nodes=query_nodes[some][group],
                    key_nodes=this_round.upload(columns.keys[group, :width]),
                    value_nodes=this_round.upload(columns.values[group, :width]),
                    mask=torch.where(seen, 0.0, -torch.inf).to(dtype).repeat_interleave(sharing, 2),
                )

    def _columns(self, blocks: Nodes, reach: int) -> _Columns:
        """A query sees its ancestors' values; with their own keys, or if it is frozen with their twins'."""
        twin, frozen = self._round.twin, self._round.frozen
        ancestors = _ancestors(blocks, self._round.parent, reach)
        block, query, distance = np.nonzero(ancestors != ROOT)
        ancestor = ancestors[block, query, distance]
        twins_key = frozen[blocks][block, query] & (twin[ancestor] != ancestor)

        # A column is a distinct triple of these. Numbering them in order puts each block's together.
        triples = len(blocks), len(twin), 2
        numbers = np.ravel_multi_index((block, ancestor, twins_key), triples)
        distinct, column_of_pair = np.unique(numbers, return_inverse=True)
        owner, node, uses_twin = np.unravel_index(distinct, triples)
        widths = np.bincount(owner)
        place_in_block = np.arange(len(distinct)) - (widths.cumsum() - widths)[owner]

        widths += -widths % _ALIGNMENT
        keys, values = np.zeros((2, len(blocks), widths.max()), dtype=np.int64)
        keys[owner, place_in_block] = np.where(uses_twin, twin[node], node)
        values[owner, place_in_block] = node
        seen = np.zeros((*blocks.shape, widths.max()), dtype=bool)
        seen[block, query, place_in_block[column_of_pair]] = True
        return _Columns(keys, values, seen, widths)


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
        ancestors, heads = _ancestors(nodes, this_round.parent, reach), upload(some["index"])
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


def _ancestors(nodes: Nodes, parent: Nodes, reach: int) -> Nodes:
    """Along a new last axis: each node, its parent and so on, `reach` in all. Past the first token, ROOT."""
    ancestors = nodes[..., None]
    jump = np.append(parent, ROOT)  # ROOT is -1, so it now leads to itself
    while ancestors.shape[-1] < reach:
        ancestors = np.concatenate([ancestors, jump[ancestors]], axis=-1)
        jump = jump[jump]  # twice as far
    return ancestors[..., :reach]


def _by_key_head(
    table: Float[Tensor, "row head d_head"], rows: Int[Tensor, "block row"], kv_heads: int
) -> Float[Tensor, "block kv_head n d_head"]:
    """Those rows, in one copy. Heads that share a key become further queries, so that no key is repeated."""
    wanted = rows[:, None] * kv_heads + torch.arange(kv_heads, device=rows.device)[:, None]
    gathered = table.reshape(len(table) * kv_heads, -1).index_select(0, wanted.flatten())
    return gathered.view(len(rows), kv_heads, -1, table.shape[2])


def _mix(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, settings: Settings) -> Tensor:
    if not settings.cap:
        return nn.functional.scaled_dot_product_attention(query, key, value, mask, scale=settings.scaling)
    scores = soft_cap((query @ key.mT).mul_(settings.scaling), settings.cap)  # which no fused kernel does
    return scores.add_(mask).softmax(-1, dtype=torch.float32).to(value.dtype) @ value


def soft_cap(scores: Tensor, cap: float) -> Tensor:
    """Overwrites `scores`."""
    squashed = scores.div_(cap).tanh_()
    return (
        squashed * cap if squashed.requires_grad else squashed.mul_(cap)
    )  # tanh's gradient needs its output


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
