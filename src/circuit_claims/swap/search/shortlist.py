"""Shortlists, from activations alone, the features that are on for one group and off for the others."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from circuit_claims.engine.fast import FastEngine
from circuit_claims.models.dictionary import Transcoders
from circuit_claims.spec.request import Feature
from circuit_claims.swap.experiment import NEURON_RATIO, Experiment
from circuit_claims.swap.search.examples import Examples
from circuit_claims.swap.search.settings import Settings

_FIRES_ON = 0.33
"""A dictionary's feature must fire on more than this share of its group."""
_MEMBER_DEPTH = 0.75
"""Past this share of the layers, little that is written at the member's token is still read."""
_EARLY_SHARE = 0.03
"""At the last token, the first layers are dropped while they hold less than this of the shortlists' strength."""


@dataclass(frozen=True)
class Shortlist:
    """No feature serves two groups."""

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

    def on(self, members: Sequence[str]) -> Float[Tensor, "member feature"]:
        return self.activations[[self.members.index(member) for member in members]]

    def typical(self, group: str, members: Sequence[str]) -> str:
        """The member that has the most of every feature of the group, counting none beyond their mean."""
        own = self.owner == self.groups.index(group)
        sizes = self.on(members)[:, own].abs()
        shares = (sizes / sizes.mean(0).clamp(min=1e-12)).clamp(max=1)
        return members[int((shares @ self.strength[own]).argmax())]


class _Found(NamedTuple):
    """Selective features, a row each."""

    layer: Tensor
    number: Tensor
    owner: Tensor
    strength: Tensor
    risk: Tensor
    activations: Tensor

    def where(self, chosen: Tensor) -> "_Found":
        return _Found(*(column[chosen] for column in self))


def shortlist(
    engine: FastEngine, method: Experiment, examples: Examples, settings: Settings, size: int
) -> Shortlist:
    """At most `size` for each group, where `method` edits. Members that were left out count only as outsiders."""
    study, dictionary = method.study, engine.dictionary
    shown = examples.training | examples.unknown
    listed = [list(study.looked_at[group]) if study.is_small else shown[group] for group in shown]
    listed += [list(study.contrasts)] if settings.contrasts else []
    members = [member for some in listed for member in some]
    group_of_member = torch.tensor([place for place, some in enumerate(listed) for _ in some])
    belongs = group_of_member == torch.arange(len(listed))[:, None]
    own = _means(torch.tensor([[member in some for member in members] for some in shown.values()]))
    others = _means(~belongs[: len(shown)])

    at_member, depth = method.placement.at == "member", engine.checkpoint.config.num_hidden_layers
    layers = [layer for layer in dictionary.layers if not at_member or layer < _MEMBER_DEPTH * depth]
    prompts = [engine.vocabulary.up_to(study.prompt(member), method.position(member)) for member in members]
    parts = []
    for layer, [inputs] in engine.trace(
        prompts, layers or dictionary.layers, [dictionary.input_hook]
    ).items():
        activations = dictionary.encoder(layer)(inputs.to(engine.device)).float().cpu()  # a layer at a time
        mean = (own @ activations).abs()
        risk = torch.zeros_like(mean)
        if not isinstance(dictionary, Transcoders):
            selective = others @ activations.abs() < NEURON_RATIO * mean
        else:
            active = (activations != 0).float()
            selective = (own @ active > _FIRES_ON) & (others @ active < settings.leak)
            if study.is_small:  # so few outsiders show little: ask how near they come to firing
                headroom = dictionary.headroom(layer, inputs.to(engine.device)).float().cpu()
                risk = _risk(headroom, belongs)[: len(shown)]
                selective &= (others @ active == 0) & (risk < settings.risk)
        best, owner = _owners(mean * selective, len(examples.training))
        kept = best.nonzero()[:, 0]
        lengths = engine.directions(layer, kept.tolist()).norm(dim=1)
        # The stream grows with depth, but at the member's token it is the early layers that recall a fact.
        usual = activations.norm(dim=1).mean() * lengths.mean() if at_member else 1
        columns = owner[kept], best[kept] * lengths / usual, risk[owner[kept], kept], activations.T[kept]
        parts.append(_Found(torch.full_like(kept, layer), kept, *columns))
    found = _Found(*map(torch.cat, zip(*parts, strict=True)))
    found = found.where((ranks(found.strength, found.owner) < size) & (found.strength > 0))
    if not at_member and len(found.layer):
        first = found.layer[found.strength.cumsum(0) > _EARLY_SHARE * found.strength.sum()][0]
        found = found.where(found.layer >= first)  # every earlier layer would slow each step of training
    features = list(zip(found.layer.tolist(), found.number.tolist(), strict=True))
    return Shortlist(
        list(shown),
        members,
        features,
        found.owner,
        found.strength,
        found.risk,
        found.activations.T,
    )


def _means(chosen: Bool[Tensor, "group member"]) -> Float[Tensor, "group member"]:
    """A product with this gives each group's mean over its chosen members."""
    return chosen / chosen.sum(1, keepdim=True)


def _owners(strength: Float[Tensor, "group feature"], known: int) -> tuple[Tensor, Tensor]:
    """Each feature's greatest strength, and that group. An unknown group gets only what no known one can use."""
    wanted = strength[:known].any(0)
    best, owner = torch.cat([strength[:known], strength[known:] * ~wanted]).max(0)
    return best, owner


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
