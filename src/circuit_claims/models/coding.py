"""The steps around a dictionary's two matrices in which the libraries that train them differ."""

from dataclasses import dataclass
from typing import Literal

import torch
from jaxtyping import Float
from torch import Tensor

Normalization = Literal["none", "constant_norm_rescale", "layer_norm"]
_EPSILON = 1e-5
"""SAELens adds this to the standard deviation, not to the variance."""


@dataclass(frozen=True)
class Coding:
    """The defaults are those of circuit-tracer's transcoders."""

    autoencoder: bool = False
    """Whether it rebuilds what it reads, and so undoes `normalization` on the way out."""
    centred_input: bool = False
    centred_output: bool = False
    """Whether it was trained on activations from which the mean over d_model had been taken."""
    normalization: Normalization = "none"
    subtracts_b_dec: bool = False
    k: int | None = None
    """How many features are active at a time, where they compete."""
    grouped: bool = False
    """GroupMax: the features lie in k equal groups, and the strongest of each is active."""
    rectified: bool = False
    """Whether a feature that wins with a negative value is zero."""

    @property
    def is_plain(self) -> bool:
        """Whether circuit-tracer's classes compute the same."""
        return self == Coding(k=self.k)

    def prepared(self, x: Float[Tensor, "token d_model"]) -> Float[Tensor, "token d_model"]:
        """What the encoder sees of a site's activations, before any b_dec is taken from it."""
        if self.normalization == "none":
            return self._centred(x)
        guard = _EPSILON if self.normalization == "layer_norm" else 0
        return (self._centred(x) / (self._scale(x) + guard)).to(x.dtype)

    def output_scale(self, x: Float[Tensor, "token d_model"]) -> Float[Tensor, "token 1"] | None:
        """What multiplies the decoder's output at each token, if anything does."""
        return self._scale(x).to(x.dtype) if self.autoencoder and self.normalization != "none" else None

    def restored(self, decoded: Tensor, x: Float[Tensor, "token d_model"]) -> Float[Tensor, "token d_model"]:
        """The decoder's output with the normalization of `x` undone."""
        if (scale := self.output_scale(x)) is None:
            return decoded
        if self.normalization == "layer_norm" and not self.centred_input:
            return decoded * scale + x.mean(-1, keepdim=True)
        return decoded * scale

    def target(self, output: Float[Tensor, "token d_model"]) -> Float[Tensor, "token d_model"]:
        """What the dictionary was trained to give, where the model computes `output`."""
        return output - output.mean(-1, keepdim=True) if self.centred_output else output

    def _centred(self, x: Tensor) -> Tensor:
        centres = self.centred_input or self.normalization == "layer_norm"
        return x - x.mean(-1, keepdim=True) if centres else x

    def _scale(self, x: Tensor) -> Float[Tensor, "token 1"]:
        exact = self._centred(x).float()
        if self.normalization == "layer_norm":
            return exact.std(-1, keepdim=True)
        root_mean_square = exact.square().mean(-1, keepdim=True).sqrt()
        return root_mean_square.masked_fill(root_mean_square == 0, 1)

    def winners(self, pre: Float[Tensor, "token feature"], chosen: slice | Tensor) -> Tensor:
        """The chosen features' activations, where features compete. `pre` holds all of them."""
        assert self.k
        if self.grouped:
            group_size = pre.shape[1] // self.k
            starts = torch.arange(self.k, device=pre.device) * group_size
            best = starts + pre.unflatten(1, (self.k, group_size)).argmax(-1)
        else:
            best = pre.topk(self.k, sorted=False).indices
        won = torch.zeros_like(pre, dtype=torch.bool).scatter_(1, best, True)[:, chosen]
        values = pre[:, chosen].relu() if self.rectified else pre[:, chosen]
        return values.masked_fill(~won, 0)

    def bar(self, pre: Float[Tensor, "token feature"]) -> Float[Tensor, "token feature"]:
        """The pre-activation at which each feature starts to fire, where features compete."""
        assert self.k
        if self.grouped:
            groups = pre.unflatten(1, (self.k, -1))
            first, second = torch.nn.functional.pad(groups, (0, 1)).topk(2).values.split(1, -1)
            bar = torch.where(groups == first, second, first).flatten(1)
        else:
            bar = pre.topk(self.k).values[:, -1:].expand_as(pre)
        return bar.relu() if self.rectified else bar
