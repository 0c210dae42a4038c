"""Attention over the tree, which the model's own blocks call through transformers' `AttentionInterface`."""

from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import partial
from math import ceil
from typing import Any, NamedTuple
from weakref import proxy

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel

from circuit_claims.engine.forward.blocks import Blocks, Heads, in_blocks
from circuit_claims.engine.plan.round import Round
from circuit_claims.engine.plan.tree import NEVER

_NAME = "circuit_claims_tree"
RUNNING: ContextVar["TreeAttention"] = ContextVar("attention")
"""That of the pass that is under way. Not every family hands keyword arguments down to its attention."""


class Scoring(NamedTuple):
    scaling: float
    cap: float | None
    window: int | None
    sinks: Float[Tensor, " head"] | None
    """The score of attending to nothing, as in gpt-oss."""

    @property
    def is_fused(self) -> bool:
        """No fused kernel has a cap or a sink."""
        return not self.cap and self.sinks is None


class Attended(NamedTuple):
    """What a layer's attention multiplied. The keys and values are those of every round so far."""

    queries: Float[Tensor, "row head d_head"]
    keys: Float[Tensor, "row kv_head d_head"]
    values: Float[Tensor, "row kv_head d_head"]
    scoring: Scoring


class _Call(NamedTuple):
    """Some blocks, as far as their rows have started. The first three are places in a table's rows and key heads."""

    queries: Int[Tensor, "pattern kv_head query"]
    keys: Int[Tensor, "pattern kv_head column"]
    values: Int[Tensor, "block kv_head column"]
    mask: Float[Tensor, "pattern 1 query column"]
    pattern_of_block: Int[Tensor, " block"] | None
    rows: int


class TreeAttention:
    """One round's attention, planned once for all the layers that look equally far back."""

    latest: Attended

    def __init__(self, this_round: Round) -> None:
        self.round = this_round
        self.hooks: dict[int, Callable[[Tensor], Tensor]] = {}
        """By layer, on its pattern. Each is given what the pattern mixes, with the heads side by side."""
        self._plans: dict[tuple[Heads, int], list[Blocks]] = {}
        self._calls: dict[Heads, list[_Call]] = {}
        """They hold until a layer at which nodes start or stop."""

    def attend(
        self,
        layer: int,
        query: Float[Tensor, "row head d_head"],
        key: Float[Tensor, "row kv_head d_head"],
        value: Float[Tensor, "row kv_head d_head"],
        scoring: Scoring,
    ) -> Float[Tensor, "row head d_head"]:
        this_round, tree = self.round, self.round.tree
        keys, values = tree.keep(("keys", layer), key), tree.keep(("values", layer), value)
        self.latest = Attended(query, keys, values, scoring)
        reach = min(scoring.window or this_round.longest, this_round.longest)
        heads = Heads(query.shape[1], key.shape[1], reach)
        if (plan := (heads, first_row := this_round.live(layer).start)) not in self._plans:
            nodes = this_round.nodes[first_row : this_round.live(NEVER - 1).stop]
            self._plans[plan] = list(in_blocks(this_round, nodes, heads, query.dtype, not scoring.is_fused))
        if layer in this_round.starts or layer == tree.stop:
            self._calls.clear()
        if heads not in self._calls:
            self._calls[heads] = list(self._calls_at(layer, heads))
        outputs = []
        for call in self._calls[heads]:
            # Heads that share a key become further queries, so that no key is repeated.
            queries = _gather(query, call.queries).view(call.queries.shape[0], heads.keys, -1, query.shape[2])
            mixed = _mix(queries, _gather(keys, call.keys), _gather(values, call.values), call, scoring)
            by_row = (
                torch.unflatten(mixed, 2, (-1, heads.sharing)).transpose(1, 2).reshape(-1, *query.shape[1:])
            )
            outputs.append(by_row[: call.rows] if call.rows < by_row.shape[0] else by_row)
        z = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
        return self.hooks[layer](z.flatten(1)).view_as(z) if layer in self.hooks else z

    def _calls_at(self, layer: int, heads: Heads) -> Iterator[_Call]:
        rows, live = self.round.key_rows(layer), self.round.live(layer)
        queries = live.stop - live.start
        earlier_rows = int(self.round.running(layer).sum()) - queries
        # The last block may hold rows that start later. Any query stands in for theirs, and is dropped.
        query_rows = (self.round.table_rows(layer) - earlier_rows).clamp_(0, queries - 1)
        key_heads = torch.arange(heads.keys, device=rows.device)[:, None]
        for group in self._plans[heads, live.start]:
            if (remaining := queries - group.first_row) <= 0:
                return
            blocks = slice(ceil(remaining / group.query_nodes.shape[1]))
            patterns = slice(group.patterns_so_far[blocks][-1])
            yield _Call(
                queries=query_rows[group.query_nodes[patterns, None, :remaining]] * heads.keys + key_heads,
                keys=rows[group.key_nodes[patterns, None]] * heads.keys + key_heads,
                values=rows[group.value_nodes[blocks, None]] * heads.keys + key_heads,
                mask=group.mask[patterns, :, : remaining * heads.sharing],
                pattern_of_block=None if group.pattern_of_block is None else group.pattern_of_block[blocks],
                rows=remaining,
            )


def _gather(
    table: Float[Tensor, "row head d_head"], places: Int[Tensor, "block kv_head row"]
) -> Float[Tensor, "block kv_head row width"]:
    """In one copy, and in few calls: with few rows, calls are most of a pass's time."""
    return torch.embedding(table.reshape(table.shape[0] * places.shape[1], -1), places)


def _mix(query: Tensor, key: Tensor, value: Tensor, call: _Call, scoring: Scoring) -> Tensor:
    if scoring.is_fused:
        return nn.functional.scaled_dot_product_attention(query, key, value, call.mask, scale=scoring.scaling)
    scores, sinks = (query @ key.mT).mul_(scoring.scaling), scoring.sinks
    if sinks is not None:  # in the order in which `attend` lists the queries
        sinks = sinks.view(query.shape[1], -1).repeat(1, query.shape[2] * query.shape[1] // len(sinks))
    scores = soft_cap(scores, scoring.cap) if scoring.cap else scores
    patterns = softmax(scores.add_(call.mask), sinks).to(value.dtype)
    if call.pattern_of_block is not None:
        patterns = patterns.index_select(0, call.pattern_of_block)
    return patterns @ value


def softmax(scores: Float[Tensor, "*query key"], sinks: Float[Tensor, "*#query"] | None) -> Tensor:
    """In float32. A sink takes its share of the whole."""
    patterns = scores.softmax(-1, dtype=torch.float32)
    if sinks is None:
        return patterns
    return patterns * (scores.float().logsumexp(-1) - sinks).sigmoid()[..., None]


def soft_cap(scores: Tensor, cap: float) -> Tensor:
    """Overwrites `scores`. A gradient needs what tanh gave."""
    capped = scores.div_(cap).tanh_()
    return capped * cap if capped.requires_grad else capped.mul_(cap)


def _own_scaling(module: Any) -> float:
    """GPT-J leaves this to the attention function, and in transformers 4 so does GPT-2."""
    scaling: float = module.head_dim**-0.5 if getattr(module, "scale_attn_weights", True) else 1.0
    by_layer = getattr(module, "scale_attn_by_inverse_layer_idx", False)
    return scaling / int(module.layer_idx + 1) if by_layer else scaling


def _attention(
    module: Any,
    query: Float[Tensor, "1 head row d_head"],
    key: Float[Tensor, "1 kv_head row d_head"],
    value: Float[Tensor, "1 kv_head row d_head"],
    *_: object,
    scaling: float | None = None,
    softcap: float | None = None,
    sliding_window: int | None = None,
    s_aux: Tensor | None = None,
    **__: object,
) -> tuple[Float[Tensor, "1 row head d_head"], None]:
    scoring = Scoring(scaling or _own_scaling(module), softcap, sliding_window, s_aux)
    # A view of a fused projection would be copied again by each call that gathers from it.
    query, key, value = (tensor[0].transpose(0, 1).contiguous() for tensor in (query, key, value))
    return RUNNING.get().attend(module.layer_idx, query, key, value, scoring)[None], None


def _gptj_attention(module: Any, *arguments: Tensor) -> tuple[Float[Tensor, "1 head row d_head"], None]:
    return _attention(module, *arguments)[0].transpose(1, 2), None


def attend_over_the_tree(decoder: PreTrainedModel) -> None:
    decoder.config._attn_implementation = _NAME
    for module in decoder.modules():
        if type(module).__name__ == "GPTJAttention":  # which is older than the interface
            vars(module)["_attn"] = partial(_gptj_attention, proxy(module))


AttentionInterface.register(_NAME, _attention)
