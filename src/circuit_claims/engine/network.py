"""Runs a round of the tree through a transformers model's own modules."""

import inspect
from collections.abc import Collection
from typing import Any, Protocol

import torch
from jaxtyping import Float
from torch import Tensor, nn

from circuit_claims.engine.tree import Round
from circuit_claims.models.architectures import Architecture


class Hooks(dict[str, Tensor]):
    """One layer's tensors under TransformerLens's names. The one that no module outputs is made on demand."""

    eps: float

    def __missing__(self, hook: str) -> Tensor:
        if hook != "ln2.hook_normalized":
            raise KeyError(hook)
        x = self["hook_resid_mid"].float()
        return (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps)).to(self["hook_resid_mid"].dtype)


class Tap(Protocol):
    def __call__(self, layer: int, hooks: Hooks, /) -> Tensor | None:
        """Sees the rows that ran this layer. Returns what to add to every joined row's output, if anything."""


class _OneDnnLinear(nn.Linear):
    """On a CPU torch sends float32 products to MKL, which takes twice as long as oneDNN on AMD's chips."""

    def forward(self, input: Tensor) -> Tensor:
        output: Tensor = torch.ops.mkldnn._linear_pointwise(input, self.weight, self.bias, "none", [], "")
        return output


class Network:
    def __init__(self, model: Any, architecture: Architecture) -> None:
        self.model, self.architecture = model, architecture
        self.decoder = model.get_decoder()
        self.config = self.decoder.config
        on_cpu = (model.device.type, model.dtype) == ("cpu", torch.float32)
        if on_cpu and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512"):
            for module in model.modules():
                if type(module) is nn.Linear and torch.backends.mkldnn.is_available():
                    module.__class__ = _OneDnnLinear

    def run(
        self,
        this_round: Round,
        tap: Tap | None = None,
        write_at: str = "hook_mlp_out",
        joins: Collection[int] = (),
        depth: int | None = None,
    ) -> Float[Tensor, "token d_model"]:
        """The residual stream after `depth` layers. `joins` are the layers at which any round may join."""
        resid = self._embed(this_round.tokens[: this_round.live(0)])
        rotations = self._rotations(resid, this_round.positions[None])
        for index, layer in enumerate(self.decoder.layers[:depth]):
            kept, live, joined = this_round.enter(index), len(resid), this_round.live(index + 1)
            hooks = Hooks()
            hooks.eps = self.config.rms_norm_eps
            if live:
                rotation = tuple(part[:, :live] for part in rotations[index])
                self._layer(layer, resid, rotation, this_round, hooks)
            mid, out = hooks.get("hook_resid_mid", resid), hooks.get(write_at, resid)
            if index in joins:
                twins = kept.row[this_round.twins[live:joined]]
                mid = torch.cat([mid, kept.extend("mid", mid)[twins]])
                out = torch.cat([out, kept.extend("out", out)[twins]])
            if tap and (delta := tap(index, hooks)) is not None:
                out = out + delta
            if write_at == "mlp.hook_out":
                out = _through(layer, self.architecture.after_mlp, out)
            resid = mid + out
        return resid

    def _layer(self, layer: Any, resid: Tensor, rotation: Any, this_round: Round, hooks: Hooks) -> None:
        attended = layer.self_attn(
            hidden_states=layer.input_layernorm(resid)[None],
            position_embeddings=rotation,
            attention_mask=None,
            this_round=this_round,
        )[0][0]
        mid = hooks["hook_resid_mid"] = resid + _through(layer, self.architecture.after_attention, attended)
        x = hooks["mlp.hook_in"] = _through(layer, self.architecture.before_mlp, mid)
        post = hooks["mlp.hook_post"] = layer.mlp.act_fn(layer.mlp.gate_proj(x)).mul_(layer.mlp.up_proj(x))
        out = hooks["mlp.hook_out"] = layer.mlp.down_proj(post)
        hooks["hook_mlp_out"] = _through(layer, self.architecture.after_mlp, out)

    def _embed(self, tokens: Tensor) -> Tensor:
        embedded: Tensor = self.decoder.embed_tokens(tokens)
        # Some releases of transformers scale inside the embedding, and some after it.
        if self.architecture.scales_embeddings and not hasattr(self.decoder.embed_tokens, "embed_scale"):
            return embedded * torch.tensor(self.config.hidden_size**0.5, dtype=embedded.dtype)
        return embedded

    def _rotations(self, like: Tensor, positions: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Each layer's rotary embedding. Gemma-3's sliding layers have their own."""
        kinds = getattr(self.config, "layer_types", None) or ["full_attention"] * len(self.decoder.layers)

        def rotation(kind: str) -> Any:
            rotary = self.decoder.rotary_emb
            if "layer_type" in inspect.signature(rotary.forward).parameters:
                return rotary(like, positions, kind)
            if kind == "sliding_attention":
                rotary = getattr(self.decoder, "rotary_emb_local", rotary)
            return rotary(like, positions)

        by_kind = {kind: rotation(kind) for kind in set(kinds)}
        return [by_kind[kind] for kind in kinds]

    def logits(self, resid: Float[Tensor, "token d_model"]) -> Float[Tensor, "token vocab"]:
        # A stream whose square overflows would be normalised to a harmless zero: make it NaN instead.
        overflow = 0 * resid.float().square().sum(1, keepdim=True)
        logits: Tensor = self.model.lm_head(self.decoder.norm(resid) + overflow.to(resid.dtype))
        cap = getattr(self.config, "final_logit_softcapping", None)
        return logits.div_(cap).tanh_().mul_(cap) if cap else logits


def _through(layer: Any, module: str | None, x: Tensor) -> Tensor:
    return getattr(layer, module)(x) if module else x
