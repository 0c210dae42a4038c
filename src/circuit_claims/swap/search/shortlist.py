"""Shortlists, from activations alone, the features that are on for one group and off for the others."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from circuit_claims.engine.fast import FastEngine
from circuit_claims.models.dictionary import Transcoders
from circuit_claims.spec.request import Feature
from circuit_claims.swap.experiment import NEURON_RATIO, Experiment
from circuit_claims.swap.search.examples import Examples

_FIRES_ON = 0.33
"""A dictionary's feature must fire on more than this share of its group."""
_LEAK = 0.15
"""In a large study, it may fire on less than this share of the other groups' members."""
_RISK = 0.1
"""In a small one it fires on none, and its estimated chance of firing on a new one is below this."""
_MEMBER_DEPTH = 0.75
"""Past this share of the layers, little that is written at the member's token is still read."""
_EARLY_SHARE = 0.03
"""At the last token, the first layers are dropped while they hold less than this of the shortlists' strength."""


@dataclass(frozen=True)
class Shortlist:
    """A feature has an entry for each group that lists it."""

    groups: list[str]
    """The known groups, and then the unknown."""
    members: list[str]
    features: list[Feature]
    """In order."""
    owner: Int[Tensor, " feature"]
    strength: Float[Tensor, " feature"]
    """The length of what the feature writes on its group."""
    risk: Float[Tensor, " feature"]
    """For a dictionary in a small study, its estimated chance of firing on a new member of another group."""
    activations: Float[Tensor, "member feature"]

    def where(self, chosen: Bool[Tensor, " feature"]) -> "Shortlist":
        features = list(compress(self.features, chosen.tolist()))
        columns = self.owner[chosen], self.strength[chosen], self.risk[chosen], self.activations[:, chosen]
        return Shortlist(self.groups, self.members, features, *columns)

    def on(self, members: Sequence[str]) -> Float[Tensor, "member feature"]:
        return self.activations[[self.members.index(member) for member in members]]

    def typical(self, group: str, members: Sequence[str]) -> str:
        """The member that has the most of every feature of the group, counting none beyond their mean."""
        own = self.owner == self.groups.index(group)
        sizes = self.on(members)[:, own].abs()
        shares = (sizes / sizes.mean(0).clamp(min=1e-12)).clamp(max=1)
        return members[int((shares @ self.strength[own]).argmax())]


class _Selective(NamedTuple):
    """Features that are selective for some group. Strength is zero for the others."""

    layer: Int[Tensor, " feature"]
    number: Int[Tensor, " feature"]
    strength: Float[Tensor, "group feature"]
    risk: Float[Tensor, "group feature"]
    activations: Float[Tensor, "member feature"]


def shortlist(
    engine: FastEngine, method: Experiment, examples: Examples, size: int, contrasts: bool
) -> Shortlist:
    """At most `size` for each group, where `method` edits. Members that were left out count only as outsiders."""
    study, shown = method.study, examples.training | examples.unknown
    listed = [list(study.looked_at[group]) if study.is_small else shown[group] for group in shown]
    listed += [list(study.contrasts)] if contrasts else []
    parts = _selective(engine, method, list(shown.values()), listed)
    found = _Selective(*(torch.cat(columns, -1) for columns in zip(*parts, strict=True)))
    strength = found.strength
    if study.is_small:  # among many groups there are too few features for each to have its own
        strength = strength * (torch.arange(len(shown))[:, None] == strength.argmax(0))
    best = strength.topk(min(size, len(found.layer)))
    is_listed = torch.zeros_like(strength, dtype=torch.bool).scatter_(1, best.indices, best.values > 0)
    kept, owner = is_listed.T.nonzero().T
    if method.placement.at == "last" and len(kept):  # every earlier layer would slow each step of training
        so_far = (strength[owner, kept] * (owner < len(examples.training))).cumsum(0)
        is_late = found.layer[kept] >= found.layer[kept[so_far >= _EARLY_SHARE * so_far[-1]][0]]
        kept, owner = kept[is_late], owner[is_late]
    return Shortlist(
        groups=list(shown),
        members=[member for some in listed for member in some],
        features=list(zip(found.layer[kept].tolist(), found.number[kept].tolist(), strict=True)),
        owner=owner,
        strength=found.strength[owner, kept],
        risk=found.risk[owner, kept],
        activations=found.activations[:, kept],
    )


def _selective(
    engine: FastEngine,
    method: Experiment,
    shown: list[list[str]],
    listed: list[list[str]],
) -> Iterator[_Selective]:
    """A layer at a time. A group's features must be on for its `shown` members, and off for all others `listed`."""
    study, dictionary = method.study, engine.dictionary
    members = [member for some in listed for member in some]
    own, belongs = (
        torch.tensor([[m in some for m in members] for some in lists]) for lists in (shown, listed)
    )
    own, others = _means(own), _means(~belongs[: len(shown)])
    at_member, depth = method.placement.at == "member", engine.checkpoint.config.num_hidden_layers
    layers = [layer for layer in dictionary.layers if not at_member or layer < _MEMBER_DEPTH * depth]
    prompts = [engine.vocabulary.up_to(study.prompt(member), method.position(member)) for member in members]
    for layer, [inputs] in engine.trace(
        prompts, layers or dictionary.layers, [dictionary.input_hook]
    ).items():
        activations = dictionary.encoder(layer)(inputs.to(engine.device)).float().cpu()
        mean = (own @ activations).abs()
        risk = torch.zeros_like(mean)
        if not isinstance(dictionary, Transcoders):
            selective = others @ activations.abs() < NEURON_RATIO * mean
        else:
            active = (activations != 0).float()
            selective = (own @ active > _FIRES_ON) & (others @ active < _LEAK)
            if study.is_small:  # so few outsiders show little: ask how near they come to firing
                headroom = dictionary.headroom(layer, inputs.to(engine.device)).float().cpu()
                risk = _risk(headroom, belongs)[: len(shown)]
                selective &= (others @ active == 0) & (risk < _RISK)
        kept = selective.any(0).nonzero()[:, 0]
        lengths = engine.directions(layer, kept.tolist()).norm(dim=1)
        if at_member:  # the stream grows with depth, but there it is the early layers that recall a fact
            lengths /= (activations.norm(dim=1).mean() * lengths.mean()).clamp(min=1e-12)
        strength = (mean * selective)[:, kept] * lengths
        yield _Selective(torch.full_like(kept, layer), kept, strength, risk[:, kept], activations[:, kept])


def _means(chosen: Bool[Tensor, "group member"]) -> Float[Tensor, "group member"]:
    """A product with this gives each group's mean over its chosen members."""
    return chosen / chosen.sum(1, keepdim=True)


def _risk(
    headroom: Float[Tensor, "member feature"], belongs: Bool[Tensor, "group member"]
) -> Float[Tensor, "group feature"]:
    """The chance that a feature fires on the likeliest of the other groups, were its headroom there normal."""
    mean = _means(belongs) @ headroom
    variance = _means(belongs) @ (headroom - belongs.T.float() @ mean).square()
    counts = belongs.sum(1, keepdim=True)
    # A few members' spread may be small by luck, so it is averaged with that of all groups.
    spread = ((variance + variance.mean(0)) / 2 * (counts + 1) / (counts - 1).clamp(min=1)).sqrt()
    chance = torch.special.ndtr(mean / spread.clamp(min=1e-12))
    is_other = ~torch.eye(len(belongs), dtype=torch.bool)
    return torch.stack([chance[rows].amax(0) for rows in is_other])


def ranks(scores: Float[Tensor, " feature"], owner: Int[Tensor, " feature"]) -> Int[Tensor, " feature"]:
    """Each feature's place among its owner's, from 0 for the highest score."""
    order = scores.argsort(descending=True, stable=True)
    order = order[owner[order].argsort(stable=True)]
    first_of_owner = torch.searchsorted(owner[order], owner[order])
    return torch.empty_like(order).index_put_((order,), torch.arange(len(order)) - first_of_owner)
