"""A loaded model, and the parts of its blocks that edits run by themselves."""

import copy
from typing import cast
from weakref import proxy

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from transformers import PreTrainedModel

from circuit_claims.engine.forward.attention import attend_over_the_tree, soft_cap
from circuit_claims.engine.forward.fused import epsilon, fuse
from circuit_claims.engine.forward.products import FasterLinear, speed_up_products
from circuit_claims.models.anatomy import Anatomy, kind_of, layer_of
from circuit_claims.models.architectures import linear_weight

Stream = Float[Tensor, "*row d_model"]
_MOST_LOGIT_ROWS, _FEWEST_ON_A_CPU = 2048, 160
"""Read at a time. The fewest still make an efficient product."""
_CPU_LOGITS = 1 << 22
"""Few enough that the allocator reuses the memory."""
_GPU_BYTES_A_LOGIT = 150
"""A logit takes at most four bytes, so logits get a small share of a GPU's memory."""


class Network:
    is_aside = False
    """Whether a part is running by itself, so that the hooks of the pass must leave it alone."""

    def __init__(self, model: PreTrainedModel, anatomy: Anatomy) -> None:
        self.model, self.anatomy, self.architecture = model, anatomy, anatomy.architecture
        self._names = list(model.state_dict())
        self.decoder = cast(PreTrainedModel, model.get_submodule(self.architecture.decoder))
        self.config = self.decoder.config
        self.blocks = list(self.decoder.get_submodule(self.architecture.blocks).children())
        self.places = [self.architecture.places(block) for block in self.blocks]
        attend_over_the_tree(self.decoder)
        fuse(self.decoder)
        self.final_norm = self.decoder.get_submodule(self.architecture.final_norm)
        speed_up_products(model)
        for block in self.blocks if self.architecture.shares_norm else ():
            self._give_the_mlp_its_own_norm(block)

    def weights(self) -> dict[str, Tensor]:
        """As transformers names and lays them out."""
        modules = dict(self.model.named_modules())
        faster = {f"{name}.weight": each for name, each in modules.items() if isinstance(each, FasterLinear)}
        others = self.model.state_dict(keep_vars=True)
        return {name: faster[name].as_it_came() if name in faster else others[name] for name in self._names}

    def _give_the_mlp_its_own_norm(self, block: nn.Module) -> None:
        """So that its input can be edited without attention's."""
        names, streams, network = self.architecture, list[Tensor](), proxy(self)
        shared = block.get_submodule(str(names.before_attention))
        block.add_module(str(names.before_mlp), own := copy.deepcopy(shared))

        def note(_: nn.Module, args: tuple[Tensor]) -> None:
            if not network.is_aside:
                streams[:] = args

        shared.register_forward_pre_hook(note)
        block.get_submodule(names.mlp).register_forward_pre_hook(
            lambda *_: None if network.is_aside else own(streams.pop())
        )

    def _aside(self, layer: int, x: Tensor, *modules: str | None) -> Tensor:
        """Through those of these modules that the block has."""
        self.is_aside, batch = True, x.flatten(0, -2)[None]
        try:
            for name in filter(None, modules):
                output = self.blocks[layer].get_submodule(name)(batch)
                batch = output[0] if isinstance(output, tuple) else output
        finally:
            self.is_aside = False
        return batch.reshape(*x.shape[:-1], batch.shape[-1])

    def before_attention(self, layer: int, resid: Stream) -> Stream:
        return self._aside(layer, resid, self.architecture.before_attention)

    def attention_out(self, layer: int, z: Float[Tensor, "row d_heads"]) -> Stream:
        """Before any norm that follows it."""
        return self._aside(layer, z, self.architecture.attention_out)

    def after_attention(self, layer: int, output: Stream) -> Stream:
        return self._aside(layer, output, self.architecture.after_attention)

    def mlp(self, layer: int, resid: Stream) -> Stream:
        """What the MLP adds to this stream."""
        names = self.architecture
        return self._aside(layer, resid, names.before_mlp, *names.mlp_modules, names.after_mlp)

    def normalized(self, layer: int, resid: Stream) -> Stream:
        """The norm before the MLP, without its gain or bias."""
        norm = self.blocks[layer].get_submodule(self.architecture.before_mlp or "")
        normalize = nn.functional.layer_norm if isinstance(norm, nn.LayerNorm) else nn.functional.rms_norm
        return normalize(resid, [resid.shape[-1]], eps=epsilon(norm))

    def by_head(self, site: int, outputs: Float[Tensor, "*n output"]) -> Float[Tensor, "*n head d_head"]:
        """A view of the queries, keys or values among the outputs of their projection."""
        kind, layer, fused = kind_of(site), layer_of(site), self.architecture.fused_qkv
        heads, d_head, which = (
            self.anatomy.heads(kind, layer),
            self.anatomy.width(kind, layer),
            "qkv".index(kind),
        )
        if fused == "by kind":
            first = sum(self.anatomy.heads(each, layer) for each in "qkv"[:which])
            return torch.unflatten(outputs, -1, (-1, d_head))[..., first : first + heads, :]
        # Each of Qwen3.5's queries is followed by its head's gate.
        return torch.unflatten(outputs, -1, (heads, -1, d_head))[..., which if fused else 0, :]

    def project(self, site: int, resid: Float[Tensor, "row d_model"]) -> Float[Tensor, "row head d_head"]:
        """The queries, keys or values of this stream."""
        kind, names = kind_of(site), self.architecture
        return self.by_head(
            site, self._aside(layer_of(site), resid, names.before_attention, names.qkv["qkv".index(kind)])
        )

    def reading_weights(
        self, site: int
    ) -> tuple[Float[Tensor, "head d_model d_head"], Float[Tensor, "head d_head"] | None]:
        """W_Q, W_K or W_V, and its bias."""
        kind = kind_of(site)
        projection = self.blocks[layer_of(site)].get_submodule(self.architecture.qkv["qkv".index(kind)])
        bias = None if projection.bias is None else self.by_head(site, cast(Tensor, projection.bias))
        return self.by_head(site, linear_weight(projection).T).transpose(0, 1), bias

    def writing_weights(self, layer: int) -> Float[Tensor, "head d_head d_model"]:
        """W_O."""
        weight = linear_weight(self.blocks[layer].get_submodule(self.architecture.attention_out))
        return weight.T.view(self.anatomy.heads("z", layer), -1, len(weight))

    @property
    def logit_rows(self) -> int:
        device, vocabulary = self.model.device, int(self.config.vocab_size)
        if device.type != "cuda":
            return min(_MOST_LOGIT_ROWS, max(_FEWEST_ON_A_CPU, _CPU_LOGITS // vocabulary))
        room: int = torch.cuda.get_device_properties(device).total_memory // _GPU_BYTES_A_LOGIT // vocabulary
        return min(_MOST_LOGIT_ROWS, max(1, room))

    def logits(
        self, resid: Float[Tensor, "row d_model"], tokens: Int[Tensor, " token"] | None = None
    ) -> Float[Tensor, "row token"]:
        """Of these tokens, or of all."""
        # Calling `forward` passes by the hook that ends a pass.
        # A stream whose square overflows would be normalised to a harmless zero: make it NaN instead.
        overflow = 0 * resid.detach().float().square().sum(1, keepdim=True)
        normalized = self.final_norm.forward(resid) + overflow.to(resid.dtype)
        unembed = self.model.get_output_embeddings()
        if tokens is None:
            logits: Tensor = unembed(normalized)
        else:
            bias = None if unembed.bias is None else unembed.bias[tokens]
            logits = nn.functional.linear(normalized, linear_weight(unembed)[tokens], bias)
        cap = getattr(self.config, "final_logit_softcapping", None)
        return soft_cap(logits, cap) if cap else logits
