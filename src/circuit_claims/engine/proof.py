"""A model proves itself when it loads: the engine must compute what its own forward pass does, at the sites named.

Each of the model's own blocks is given the engine's input to it, so that rounding does not grow from layer to layer.
"""

import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.masking_utils import eager_mask

from circuit_claims.engine.forward.attention import Scoring, TreeAttention
from circuit_claims.engine.forward.forward import forward, running
from circuit_claims.engine.forward.network import Network
from circuit_claims.engine.plan.round import Round
from circuit_claims.engine.plan.tree import Tree
from circuit_claims.errors import ClaimsError
from circuit_claims.models.anatomy import kind_of, layer_of, numbered
from circuit_claims.models.architectures import has
from circuit_claims.models.checkpoint import MAX_PROMPT, is_out_of_memory
from circuit_claims.spec.sites import KINDS, Site

Rows = Float[Tensor, "token width"]
_OWN_ATTENTION = "circuit_claims_float32"
_TOKENS = 6
_FLOAT32_STEP = 2e-5
"""How far apart two float32 sums of the same terms may be."""
_STEPS = 4
"""A difference may be this many times what one step of rounding makes."""


class Comparison(NamedTuple):
    failure: str
    """What is wrong, if the two differ."""
    ours: Rows
    theirs: Rows
    jittered: Rows | None = None
    """Theirs, from an input that is one step of rounding away. Some layers magnify that."""


def _own_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *rest: Any, **more: Any
) -> Any:
    """The family's eager attention, in float32: in 16 bits it loses scores as large as Pythia's."""
    eager = sys.modules[type(module).__module__].eager_attention_forward
    mixed, patterns = eager(module, query.float(), key.float(), value.float(), *rest, **more)
    return mixed.to(query.dtype), patterns


AttentionInterface.register(_OWN_ATTENTION, _own_attention)
AttentionMaskInterface.register(_OWN_ATTENTION, eager_mask)


@torch.no_grad()
def prove(network: Network, plain: PreTrainedModel) -> None:
    """`plain` is the same model, as transformers builds it. It is of no other use afterwards."""
    plain.config._attn_implementation = _OWN_ATTENTION
    refusal = f"{network.anatomy.name} has the modules of {network.architecture.name}, but"
    try:
        probe = _Probe(network)
        comparisons = [*probe.sites(), *probe.against(plain)]
        failures = [each.failure for each in comparisons if _differ(each, probe.step)]
        failures += probe.windows(plain)
    except Exception as error:  # another family's code may raise anything
        if is_out_of_memory(error):
            raise
        raise ClaimsError(f"{refusal} the engine cannot run it ({type(error).__name__}: {error})") from error
    if failures:
        raise ClaimsError(f"{refusal} computes otherwise, so it is not run: {failures[0]}")


def _differ(comparison: Comparison, step: float) -> bool:
    """At most tokens: rounding may send one to other experts. A NaN is reported when it reaches a result."""
    _, ours, theirs, jittered = comparison
    if ours.shape != theirs.shape:
        return True
    theirs = theirs.float()
    rounding = step * theirs.norm(dim=1) + (0 if jittered is None else (jittered - theirs).norm(dim=1))
    return int(((ours - theirs).norm(dim=1) > _STEPS * rounding).sum()) * 2 >= len(ours)


class _Probe:
    """One sequence through the engine, with every site read. Another shares its tree, and must not be seen."""

    def __init__(self, network: Network) -> None:
        self._network, self._anatomy, device = network, network.anatomy, network.model.device
        self.step = max(_FLOAT32_STEP, torch.finfo(network.model.dtype).eps)
        other, *tokens = np.linspace(0, network.config.vocab_size, _TOKENS + 3, dtype=int)[1:-1].tolist()
        self._tokens, tree = torch.tensor([tokens], device=device), Tree(device)
        tree.path((tokens[0], other))
        self._nodes = np.array(tree.path(tuple(tokens)))
        self._attention = TreeAttention(Round(tree))
        self._rows = self._attention.round.rows(self._nodes, 0)
        self._seen: dict[int, Rows] = {}
        self._scorings: dict[int, Scoring] = {}
        numbers = {self._anatomy.number(site) for site in self._all_sites()} | {self._anatomy.logits}
        with ExitStack() as stack:
            self._further = dict[int, Tensor]()
            for layer, block in enumerate(network.blocks):
                if (name := network.architecture.further_output) and has(block, name):
                    keep = partial(self._keep_further, layer)
                    stack.enter_context(block.get_submodule(name).register_forward_hook(keep))
            forward(network, self._attention, {number: partial(self._keep, number) for number in numbers})

    def _all_sites(self) -> Iterator[Site]:
        for layer, its in enumerate(self._anatomy.layers):
            yield from (Site(kind, layer) for kind in KINDS.keys() - its.lacks if KINDS[kind].has_layer)

    def _keep(self, site: int, rows: Rows) -> None:
        self._seen[site] = rows[self._rows]
        if kind_of(site) == "pattern":
            self._scorings[layer_of(site)] = self._attention.latest.scoring

    def _keep_further(self, layer: int, _: nn.Module, __: object, output: Tensor) -> None:
        self._further[layer] = output[0, self._rows]

    def _at(self, kind: str, layer: int) -> Rows:
        return self._seen[self._anatomy.number(Site(kind, layer))]

    def sites(self) -> Iterator[Comparison]:
        """Each must be what its name says, of those before it."""
        network, names = self._network, self._network.architecture
        for layer, (block, its) in enumerate(zip(network.blocks, self._anatomy.layers, strict=True)):
            at, where = partial(self._at, layer=layer), f"in layer {layer},"
            for kind in sorted({"q", "k", "v"} - its.lacks.keys()):
                projected = network.project(numbered(kind, layer), at("resid_pre")).flatten(1)
                yield Comparison(f"{where} {kind} is not a projection of resid_pre", projected, at(kind))
            if "z" not in its.lacks:
                if layer not in self._scorings:
                    raise NotImplementedError(
                        "its attention does not go through transformers' AttentionInterface"
                    )
                written = network.after_attention(layer, network.attention_out(layer, at("z")))
                yield Comparison(f"{where} attn_out is not a projection of z", written, at("attn_out"))
            middle = at("resid_pre") + at("attn_out")
            if "mlp_in" not in its.lacks:
                read = at("resid_pre") if self._anatomy.is_parallel else middle
                yield Comparison(f"{where} mlp_in is not the residual stream", at("mlp_in"), read)
                output = network.mlp(layer, at("mlp_in"))
                yield Comparison(
                    f"{where} mlp_out is not what the MLP makes of mlp_in", output, at("mlp_out")
                )
            if "mlp_post" not in its.lacks:
                output = block.get_submodule(names.mlp_out)(at("mlp_post"))
                yield Comparison(
                    f"{where} the MLP's output is not that of its neurons", output, at("mlp_raw_out")
                )
            total = middle + at("mlp_out") + self._further.get(layer, 0)
            total = total * getattr(block, names.stream_scale) if names.stream_scale else total
            yield Comparison(
                f"{where} attn_out and mlp_out do not add up to the stream", total, at("resid_post")
            )

    def against(self, plain: PreTrainedModel) -> Iterator[Comparison]:
        """Two copies of the sequence run. The second's stream is jittered as it enters each block."""
        names, arrived = self._network.architecture, list[Tensor]()
        decoder = plain.get_submodule(names.decoder)
        streams = [self._seen[numbered("resid_pre", layer)] for layer in range(self._anatomy.depth + 1)]
        signs = (
            torch.arange(streams[0].numel(), device=streams[0].device)
            .square()
            .sin()
            .sign()
            .view_as(streams[0])
        )

        def enter(ours: Rows, _: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
            arrived.append(args[0])
            return torch.stack([ours, (ours * (1 + self.step * signs)).to(ours.dtype)]), *args[1:]

        with ExitStack() as stack:
            modules = [
                *decoder.get_submodule(names.blocks).children(),
                decoder.get_submodule(names.final_norm),
            ]
            for module, stream in zip(modules, streams, strict=True):
                stack.enter_context(module.register_forward_pre_hook(partial(enter, stream)))
            logits = plain(self._tokens.repeat(2, 1), use_cache=False).logits
        for layer, (ours, theirs) in enumerate(zip(streams, arrived, strict=True)):
            what = f"layer {layer - 1}'s output" if layer else "the embedding"
            yield Comparison(f"{what} differs from that of its own forward pass", ours, *theirs)
        ours = self._network.logits(streams[-1])
        yield Comparison("the logits differ from those of its own forward pass", ours, *logits)

    def windows(self, plain: PreTrainedModel) -> Iterator[str]:
        """A family may say only in its masks how far back a layer looks, which a short probe cannot show."""
        settings = plain.config.to_dict().items()
        spans = [
            n for key, n in settings if re.search(r"window(_size)?$|attention_chunk", key) and type(n) is int
        ]
        if not (spans := [span for span in spans if 0 < span < MAX_PROMPT]):
            return
        length = min(max(spans) + 2, plain.config.max_position_embeddings)
        for layer, mask in _masks(plain, self._network, length).items():
            if layer in self._scorings:
                theirs, ours = (
                    int((mask[0, 0, -1, :length] == 0).sum()),
                    self._scorings[layer].window or length,
                )
                if theirs != min(ours, length):
                    yield f"layer {layer}'s mask keeps it to {theirs:,} tokens, and its attention is not told so"


def _masks(plain: PreTrainedModel, network: Network, length: int) -> dict[int, Tensor]:
    """What each block is given for a sequence this long. None of them runs."""
    names, masks = network.architecture, dict[int, Tensor]()
    decoder = plain.get_submodule(names.decoder)

    def skip(layer: int, stream: Tensor, *_: object, **given: Any) -> Tensor:
        masks[layer] = given["attention_mask"]
        return stream.new_zeros(1, 1, stream.shape[-1])  # of which transformers 4 may take the first item

    with ExitStack() as stack:
        for layer, block in enumerate(decoder.get_submodule(names.blocks).children()):
            stack.enter_context(running(block, partial(skip, layer)))
        decoder(torch.zeros(1, length, dtype=torch.long, device=plain.device), use_cache=False)
    return masks
