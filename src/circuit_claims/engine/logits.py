"""Reads what is wanted from rows of logits, in few passes over them and without waiting for the device."""

from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

_CACHED = 1 << 20
"""As many logits as stay in a CPU's cache."""
_STRETCH = 128


class Summary(NamedTuple):
    """In log-probabilities. Of tokens that tie for the first place, the lowest comes first, as in generation."""

    top: Float[Tensor, "row k"]
    ids: Int[Tensor, "row k"]
    wanted: Float[Tensor, "row token"]


def summary(logits: Float[Tensor, "row vocab"], k: int, wanted: Int[Tensor, "row token"]) -> Summary:
    k = min(k, logits.shape[1])
    ids = best(logits, k)
    n = max(1, _CACHED // logits.shape[1]) if logits.device.type == "cpu" else len(logits)
    parts = zip(logits.split(n), torch.cat([ids, wanted], 1).split(n), strict=True)
    logprobs = torch.cat([some.log_softmax(-1, dtype=torch.float32).gather(1, read) for some, read in parts])
    return Summary(logprobs[:, :k], ids, logprobs[:, k:])


def best(logits: Float[Tensor, "row vocab"], k: int) -> Int[Tensor, "row k"]:
    """As topk, in one quick pass: the k best entries lie in the k stretches with the best maxima."""
    whole, device = logits.shape[1] // _STRETCH, logits.device
    if whole <= k:
        return _lowest_first(logits, k)
    maxima = logits[:, : whole * _STRETCH].unflatten(1, (whole, _STRETCH)).amax(-1)
    stretches = _lowest_first(maxima, k).sort().values
    candidates = (stretches[..., None] * _STRETCH + torch.arange(_STRETCH, device=device)).flatten(1)
    remainder = torch.arange(whole * _STRETCH, logits.shape[1], device=device).expand(len(logits), -1)
    candidates = torch.cat([candidates, remainder], 1)
    return candidates.gather(1, _lowest_first(logits.gather(1, candidates), k))


def _lowest_first(scores: Tensor, k: int) -> Tensor:
    """topk's places. Which of equal entries it puts first depends on k, where argmax takes the lowest."""
    listed, lowest = scores.topk(k).indices, scores.argmax(1, keepdim=True)
    return torch.cat([lowest, torch.where(listed == lowest, listed[:, :1], listed)[:, 1:]], 1)
