"""Puts hooks at a model's sites for one pass, and gives each block only the rows that have started."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from circuit_claims.engine.forward.attention import TreeAttention
from circuit_claims.engine.forward.network import Network
from circuit_claims.engine.plan.round import Round
from circuit_claims.engine.prefixes.reuse import Returning
from circuit_claims.models.anatomy import kind_of, layer_of, numbered

Rows = Float[Tensor, "row width"]
Hook = Callable[[Rows], Rows | None]
"""Sees a site's tensor, with a row for each node that has started. Returns another to replace it, or None.

A pattern's hook sees what the pattern mixes, which is `z` before any gate. That of the logits sees what enters the final norm.
"""
BETWEEN_BLOCKS = ("embed", "resid_pre", "logits")


def depth_to(sites: Iterable[int]) -> int:
    """How many layers must run for a pass to reach all of these."""
    return int(max(layer_of(site) + (kind_of(site) not in BETWEEN_BLOCKS) for site in sites))


class Finished(Exception):
    """Leaves the model's `forward` once the last layer that is wanted has run."""


def _in_turn(hooks: Sequence[Hook], rows: Rows) -> Rows:
    for hook in hooks:
        if (written := hook(rows)) is not None:
            rows = written
    return rows


class Hooks:
    result: Rows
    _live: slice | None = None
    _cut: Callable[[Tensor], Tensor]
    """To the rows that are live. Most layers have the same as the one before, so it remembers."""

    def __init__(
        self,
        network: Network,
        attention: TreeAttention,
        hooks: Mapping[int, Hook],
        depth: int,
        returning: Returning | None,
    ) -> None:
        """`hooks` go by the sites' numbers. The pass ends after `depth` layers."""
        self._network, self._round, self._depth = network, attention.round, depth
        self._returning = returning
        self._positions = self._round.positions[None]
        self._hooks: dict[int, list[Hook]] = defaultdict(list, {site: [hook] for site, hook in hooks.items()})
        for site in hooks:
            if kind_of(site) == "resid_mid":
                self._hook_mid_block(layer_of(site), self._hooks.pop(site))
            elif kind_of(site) == "pattern":
                attention.hooks[layer_of(site)] = partial(_in_turn, self._hooks.pop(site))
        self._branches = {start: self._branch(start - 1) for start in self._round.edited_starts}
        if (is_read := self._round.is_read) is not None:
            self._leave_out_unread(depth - 1, is_read[self._round.nodes[self._round.live(depth - 1)]])
        hooked = set(map(layer_of, self._hooks))
        self.idle = set(range(1, min(depth, self._round.first_layer))) - hooked
        """Layers after the first with no rows and no hooks. They need not run at all."""

    def _at(self, kind: str, layer: int) -> list[Hook]:
        """On a model with no norm after its MLP, the output before that norm is `mlp_out`."""
        is_alias = kind == "mlp_raw_out" and not self._network.architecture.after_mlp
        return self._hooks[numbered("mlp_out" if is_alias else kind, layer)]

    def _hook_mid_block(self, layer: int, hooks: list[Hook]) -> None:
        """No module takes the stream itself in mid-block, so a change to it is added to attention's output."""
        entering: list[Tensor] = []

        def through_attention(attn_out: Rows) -> Rows | None:
            stream = entering.pop() + attn_out
            written = _in_turn(hooks, stream)
            return None if written is stream else attn_out + (written - stream)

        self._at("resid_pre", layer).append(entering.append)
        self._at("attn_out", layer).append(through_attention)

    def _leave_out_unread(self, layer: int, is_read: NDArray[np.bool_]) -> None:
        """Most of a prompt's tokens give the last layer only keys and values, so they skip its MLP.

        They get NaN in its place, so that reading one by mistake is an error and never a result.
        """
        if is_read.all():
            return
        rows = self._round.upload(np.flatnonzero(is_read))

        def put_back(output: Rows) -> Rows:
            return output.new_full((len(is_read), output.shape[1]), torch.nan).index_put_((rows,), output)

        self._at("mlp_in", layer).append(lambda stream: stream[rows])
        self._at("mlp_raw_out", layer).insert(0, put_back)

    def _branch(self, layer: int) -> "_Branch":
        branch = _Branch(self._round, layer)
        if self._network.anatomy.is_parallel:
            self._at("attn_out", layer).append(branch.add_to_stream)
        self._at("mlp_in", layer).insert(0, branch.add_to_stream)
        self._at("mlp_raw_out", layer).insert(0, branch.add_rows)
        self._at("mlp_out", layer).append(branch.take_rows)
        return branch

    def attach(self) -> list[RemovableHandle]:
        blocks, places = self._network.blocks, self._network.places
        handles = [
            block.register_forward_pre_hook(partial(self._enter, layer), with_kwargs=True)
            for layer, block in enumerate(blocks[: self._depth])
            if layer not in self.idle
        ]
        after_last = [*blocks, self._network.final_norm][self._depth]
        handles.append(after_last.register_forward_pre_hook(self._finish))
        for site in sorted(self._hooks):  # two sites may share a module, which calls them in this order
            if kind_of(site) not in BETWEEN_BLOCKS:
                place = places[layer_of(site)][kind_of(site)]
                module = blocks[layer_of(site)].get_submodule(place.module)
                if place.side == "input":
                    handles.append(module.register_forward_pre_hook(partial(self._on_input, site)))
                else:
                    handles.append(module.register_forward_hook(partial(self._on_output, site)))
        return handles

    def _through(self, site: int, rows: Rows) -> Rows:
        return _in_turn(self._hooks.get(site, ()), rows)

    def _entering(self, layer: int, resid: Float[Tensor, "1 n d_model"]) -> Rows:
        rows = torch.cat([resid[0], self._branches[layer].resid]) if layer in self._branches else resid[0]
        if layer == 0:
            rows = self._embedded(rows[self._round.live(0)])
        elif layer == self._round.tree.stop:
            rows = rows[self._round.live(layer).start - self._round.live(layer - 1).start :]
        if self._returning:
            rows = self._returning.entering(layer, rows)
        return self._through(numbered("resid_pre", layer), rows)

    def _embedded(self, rows: Rows) -> Rows:
        """As in TransformerLens, `embed` is without the positions."""
        site = numbered("embed", 0)
        if not (self._network.architecture.learned_positions and site in self._hooks):
            return self._through(site, rows)
        tokens: Tensor = self._network.decoder.get_input_embeddings()(self._round.tokens[self._round.live(0)])
        return rows + (self._through(site, tokens) - tokens)

    def _enter(
        self, layer: int, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        resid, live = self._entering(layer, args[0]), self._round.live(layer)
        if live != self._live:
            self._live, self._cut = live, cache(lambda by_row: by_row[:, live])
        positions = {
            name: tuple(map(self._cut, cos_and_sin))
            for name, cos_and_sin in kwargs.items()
            if name.startswith("position_embeddings")  # Gemma-3 has two, in transformers 4
        }
        by_index = {"position_ids": self._cut(self._positions)} if "position_ids" in kwargs else {}
        return (resid[None], *args[1:]), kwargs | positions | by_index

    def _finish(self, _: nn.Module, args: tuple[Any, ...]) -> None:
        self.result = self._through(numbered("logits", self._depth), self._entering(self._depth, args[0]))
        raise Finished

    def _on_input(self, site: int, module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return self._on_output(site, module, args, args[0]), *args[1:]

    def _on_output(self, site: int, _: nn.Module, __: object, output: Any) -> Any:
        if self._network.is_aside:
            return output
        if isinstance(output, tuple):  # some mixtures of experts also return their routing
            return self._at_a_module(site, output[0]), *output[1:]
        return self._at_a_module(site, output)

    def _at_a_module(self, site: int, tensor: Float[Tensor, "*batch row width"]) -> Tensor:
        """OPT's MLP has no axis for the batch."""
        network, kind, whole = self._network, kind_of(site), tensor.flatten(0, -2)
        if kind == "ln2_normalized":  # which no module outputs
            self._through(site, network.normalized(layer_of(site), whole))
            return tensor
        rows = network.by_head(site, whole).flatten(1) if kind in ("q", "k", "v") else whole
        if (written := self._through(site, rows)) is rows:
            return tensor
        if written.shape[1] == whole.shape[1]:
            return written[None] if tensor.dim() == 3 else written
        part = network.by_head(site, tensor := tensor.clone())
        part.copy_(written.view(part.shape))
        return tensor


class _Branch:
    """The nodes that leave their originals at one layer's MLP output, and so start at the next layer.

    They do not run the block. Each borrows its original's MLP output, as an extra row for the hooks to write,
    and adds that to its original's stream.
    """

    resid: Tensor
    """What these nodes take into the next layer."""

    def __init__(self, this_round: Round, layer: int) -> None:
        live = this_round.live(layer)
        self._tree, self._layer, self._live = this_round.tree, layer, live.stop - live.start
        nodes = this_round.nodes[live.stop : this_round.live(layer + 1).stop]
        self._original_rows = this_round.table_rows(layer)[this_round.upload(nodes)]
        self._stream: Tensor | None = None

    def add_to_stream(self, part: Tensor) -> None:
        self._stream = part if self._stream is None else self._stream + part

    def add_rows(self, output: Tensor) -> Tensor:
        return torch.cat([output, self._tree.keep(("MLP output", self._layer), output)[self._original_rows]])

    def take_rows(self, output: Tensor) -> Tensor:
        assert self._stream is not None
        stream = self._tree.keep(("stream", self._layer), self._stream)
        self.resid = stream[self._original_rows] + output[self._live :]
        return output[: self._live]
