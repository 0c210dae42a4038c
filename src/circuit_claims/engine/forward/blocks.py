"""Cuts a round's rows into blocks of neighbours, and lists the keys and values that each block attends to.

A block gathers all that any of its queries may see, and a mask tells them apart.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from numpy.typing import NDArray
from torch import Tensor

from circuit_claims.engine.plan.round import Round
from circuit_claims.engine.plan.tree import ROOT, Nodes, ragged

_FEWEST_QUERIES, _MOST_QUERIES = 16, 128
"""In a block. Its queries mostly have keys of their own, so it is about as long as what they share: a prompt."""
_ALIGNMENT = 8
"""CUDA's fused kernel would copy, at every layer, a mask whose width is no multiple of this."""
_PAIRS_PLANNED = 1 << 20
"""How many pairs of a query and its ancestor are planned at a time."""
_CPU_SCORES, _GPU_SCORES = 1 << 20, 1 << 26
"""How many attention scores one call computes: what stays in a CPU's cache; a full batch's on a GPU."""


class _Columns(NamedTuple):
    """What each block attends to. A block with fewer columns than the widest is padded with unseen ones."""

    keys: Nodes
    values: Nodes
    seen: NDArray[np.bool_]
    widths: NDArray[np.int64]


class Blocks(NamedTuple):
    """Consecutive blocks that go through one call.

    Blocks with the same queries, keys and mask have the same pattern, as do a prompt's edits under frozen attention.
    """

    first_row: int
    value_nodes: Int[Tensor, "block column"]
    query_nodes: Int[Tensor, "pattern query"]
    key_nodes: Int[Tensor, "pattern column"]
    mask: Float[Tensor, "pattern 1 query column"]
    """With each query listed once for each of the heads that share a key."""
    pattern_of_block: Int[Tensor, " block"] | None
    """None if each has its own."""
    patterns_so_far: Nodes
    """How many of the patterns are those of the blocks up to each one."""


class Heads(NamedTuple):
    queries: int
    keys: int
    reach: int
    """How many tokens each sees, its own included."""

    @property
    def sharing(self) -> int:
        """How many heads have each key."""
        return self.queries // self.keys


def in_blocks(
    this_round: Round, nodes: Nodes, heads: Heads, dtype: torch.dtype, share_patterns: bool
) -> Iterator[Blocks]:
    upload = this_round.upload
    size = min(len(nodes), _MOST_QUERIES, max(_FEWEST_QUERIES, 1 << this_round.longest.bit_length()))
    if this_round.past >= len(nodes) * this_round.longest // 2:  # each row has its own, as in generation
        size = 1
    blocks = np.pad(nodes, (0, -len(nodes) % size), mode="edge").reshape(-1, size)
    query_nodes = np.where(this_round.frozen[blocks], this_round.original[blocks], blocks)
    budget = _CPU_SCORES if this_round.tree.device.type == "cpu" else _GPU_SCORES
    planned_together = max(1, _PAIRS_PLANNED // (size * heads.reach))
    for first in range(0, len(blocks), planned_together):
        some = slice(first, first + planned_together)
        columns = _columns(this_round, blocks[some], heads.reach)
        run_together = max(1, budget // (heads.queries * columns.seen[0].size))
        for offset in range(0, len(columns.seen), run_together):
            group = slice(offset, offset + run_together)
            width = columns.widths[group].max()
            queries, keys, seen = (
                query_nodes[some][group],
                columns.keys[group, :width],
                columns.seen[group, :, :width],
            )
            distinct = pattern = np.arange(len(queries))
            if share_patterns:
                distinct, pattern = _distinct(queries, keys, np.packbits(seen, axis=-1))
            mask = torch.where(upload(seen[distinct, None]), 0.0, -torch.inf).to(dtype)
            yield Blocks(
                first_row=(first + offset) * size,
                value_nodes=upload(columns.values[group, :width]),
                query_nodes=upload(queries[distinct]),
                key_nodes=upload(keys[distinct]),
                mask=mask.repeat_interleave(heads.sharing, 2),
                pattern_of_block=upload(pattern) if len(distinct) < len(pattern) else None,
                patterns_so_far=np.maximum.accumulate(pattern) + 1,
            )


def _distinct(*parts: NDArray[Any]) -> tuple[Nodes, Nodes]:
    """The rows that repeat no earlier row in all of these parts, and for every row which of those it equals."""
    rows = np.concatenate([part.reshape(len(part), -1).view(np.uint8) for part in parts], axis=1)
    _, first, of_row = np.unique(rows.view(f"V{rows.shape[1]}")[:, 0], return_index=True, return_inverse=True)
    return np.unique(first[of_row], return_inverse=True)


def _columns(this_round: Round, blocks: Nodes, reach: int) -> _Columns:
    """A query sees its ancestors' values; with their own keys, or if it is frozen with their originals'.

    A block's first columns are its own rows, which form *chains*: each row the child of the one before. The others are
    the chains' ancestors. Those are listed once for each distinct parent of a chain, and not for each query.
    """
    original, (count, size) = this_round.original, blocks.shape
    parents, frozen = this_round.parent[blocks], this_round.frozen[blocks]
    begins = np.ones(blocks.shape, bool)
    begins[:, 1:] = (parents[:, 1:] != blocks[:, :-1]) | (frozen[:, 1:] != frozen[:, :-1])
    chain = begins.cumsum().reshape(blocks.shape) - 1
    stems, stem_of_chain = _triples(np.nonzero(begins)[0], parents[begins], frozen[begins])

    ancestors = this_round.ancestors(stems.node, reach)
    stem, distance = np.nonzero(ancestors != ROOT)
    ancestor = ancestors[stem, distance]
    earlier, column = _triples(
        stems.block[stem], ancestor, stems.frozen[stem] & (original[ancestor] != ancestor)
    )
    counts = np.bincount(earlier.block, minlength=count)
    place = size + ragged(counts)[1]
    widths = size + counts + -(size + counts) % _ALIGNMENT

    values, uses_original = np.zeros((2, count, widths.max()), np.int64)
    values[:, :size], values[earlier.block, place] = blocks, earlier.node
    uses_original[:, :size], uses_original[earlier.block, place] = frozen, earlier.frozen
    seen_from_stem = np.zeros((len(stems.node), widths.max()), bool)
    seen_from_stem[stem, place[column]] = True
    seen = seen_from_stem[stem_of_chain[chain]]
    seen[..., :size] = (chain[..., None] == chain[:, None]) & np.tri(size, dtype=bool)
    if reach < this_round.longest:
        seen &= this_round.position[blocks][..., None] - reach < this_round.position[values][:, None]
    return _Columns(np.where(uses_original, original[values], values), values, seen, widths)


class _Triples(NamedTuple):
    block: Nodes
    node: Nodes
    frozen: NDArray[np.bool_]


def _triples(block: Nodes, node: Nodes, frozen: NDArray[np.bool_]) -> tuple[_Triples, Nodes]:
    """The distinct ones, with each block's together, and which of them each is."""
    shape = block.max(initial=0) + 1, node.max(initial=0) - ROOT + 1, 2
    distinct, places = np.unique(
        np.ravel_multi_index((block, node - ROOT, frozen), shape), return_inverse=True
    )
    blocks, nodes, flags = np.unravel_index(distinct, shape)
    return _Triples(blocks, nodes + ROOT, flags.astype(bool)), places
