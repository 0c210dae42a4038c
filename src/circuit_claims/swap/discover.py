"""Finds each group's supernode, looking at the study's discovery members alone.

First activations shortlist the selective features. Then edits choose among them: starting from the
strongest few, each round adds or drops the feature that most improves swaps between discovery members.
The settings were chosen on the `world` study's development countries.
"""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from circuit_claims.engine.fast import FastEngine
from circuit_claims.errors import ClaimsError
from circuit_claims.lab.result import Result, describe_prediction
from circuit_claims.models.dictionary import Transcoders
from circuit_claims.spec.request import Feature, Request
from circuit_claims.spec.subject import ForStudy
from circuit_claims.swap.experiment import NEURON_RATIO, Experiment
from circuit_claims.swap.study import SwapStudy

Supernodes = dict[str, tuple[Feature, ...]]


@dataclass(frozen=True)
class Settings:
    features: int = 8
    """The most that a group may have."""
    contrasts: bool = False
    """Whether the study's `contrasts` count as outsiders too."""
    leak: float = 0.15
    """A feature may fire on less than this share of the other groups' members."""
    clearance: float = 2.0
    """In a small study, how many standard deviations below firing a feature must be on each other group."""
    shortlist: int = 16
    rounds: int = 6
    probes: int = 8
    """Swaps into a group, and half as many out of it, on which a change is tried."""
    seed: int = 0
    insist: bool = False
    """Whether to fail if the model cannot do the task. Controls search under wrong labels on purpose."""


class _Candidate(NamedTuple):
    """A selective feature, and the length of what it writes: its group's mean, and on each member."""

    feature: Feature
    mean: float
    by_member: Tensor


def discover(engine: FastEngine, study: SwapStudy, settings: Settings = Settings()) -> ForStudy:
    members = study.looked_at
    method = Experiment(study, engine.subject.model_copy(update={"supernodes": dict.fromkeys(members, ())}))
    requests = [method.request(m, "baseline", (), group) for group in members for m in members[group]]
    baselines = engine.measure(requests, study.answers)
    right = {m.member for m in baselines if Result(m).predicts(*m.answers)}
    if settings.insist and not right:
        raise ClaimsError(
            f"{engine.checkpoint.name} gets no discovery member's answer right, so there is nothing to find: on "
            f"{baselines[0].prompt!r} it {describe_prediction(baselines[0])}. Try another template or model"
        )
    usable = {group: [m for m in names if m in right] for group, names in members.items()}
    shown = {group: usable[group] or list(members[group]) for group in members}
    shortlists, donors = _shortlist(engine, study, members, shown, settings)
    for group, donor in donors.items():  # a donor that the study tests is not ours to look at
        fixed = study.donor(group, donor)
        donors[group] = fixed if fixed in members[group] else donor
    search = _Search(engine, Experiment(study.varied(donors=donors), method.subject), shown, settings)
    # An answer that the model never gives is no guide: such a group keeps its most active features.
    known = [group for group in members if usable[group]]
    chosen = {group: shortlist[: settings.features] for group, shortlist in shortlists.items()}
    chosen |= search.run({group: shortlists[group] for group in known}) if len(known) > 1 else {}
    return ForStudy(
        supernodes={group: tuple(sorted(features)) for group, features in chosen.items()},
        seen=tuple(m for names in members.values() for m in names if m in study.members),
        donors=donors if study.choose_donors else {},
    )


def _shortlist(
    engine: FastEngine,
    study: SwapStudy,
    members: dict[str, tuple[str, ...]],
    shown: dict[str, list[str]],
    settings: Settings,
) -> tuple[Supernodes, dict[str, str]]:
    """Each group's selective features, strongest first, and the member on which they are most typical."""
    if settings.contrasts and not study.contrasts:
        raise ClaimsError(f"study {study.name}: contrasts: is missing: list members of no group there")
    dictionary, groups = engine.dictionary, list(members)
    names = [m for group in groups for m in members[group]] + list(
        study.contrasts if settings.contrasts else ()
    )
    own = torch.tensor([[m in shown[group] for m in names] for group in groups]).float()
    others = torch.tensor([[m not in members[group] for m in names] for group in groups]).float()
    own, others = (mask / mask.sum(1, keepdim=True) for mask in (own, others))
    found: list[list[_Candidate]] = [[] for _ in groups]
    prompts = [engine.vocabulary.prompt(study.prompt(m)) for m in names]
    for layer, [inputs] in engine.trace(prompts, dictionary.layers, [dictionary.input_hook]).items():
        activations = dictionary.encoder(layer)(inputs.to(engine.device)).float().cpu()  # a layer at a time
        strength = (own @ activations).abs()
        if not isinstance(dictionary, Transcoders):
            selective = others @ activations.abs() < NEURON_RATIO / 2 * strength
        else:
            active = (activations != 0).float()
            selective = (own @ active > 0.33) & (others @ active < settings.leak)
            if study.is_small:  # so few outsiders show little: ask how near they come to firing
                headroom = dictionary.headroom(layer, inputs.to(engine.device)).float().cpu()
                selective &= _clear_of_the_others(
                    headroom, [len(members[g]) for g in groups], settings.clearance
                )
        best, owner = (strength * selective).max(0)  # no feature serves two groups
        kept = best.nonzero()[:, 0]
        norms = engine.directions(layer, kept.tolist()).norm(dim=1)
        for feature, norm in zip(kept.tolist(), norms.tolist(), strict=True):
            entry = _Candidate(
                (layer, feature), float(best[feature]) * norm, activations[:, feature].abs() * norm
            )
            found[int(owner[feature])].append(entry)
    shortlists, donors = {}, {}
    for group, entries in zip(groups, found, strict=True):
        entries = sorted(entries, key=lambda entry: -entry.mean)[
            : max(settings.shortlist, 2 * settings.features)
        ]
        shortlists[group] = tuple(entry.feature for entry in entries)
        # Typical: the member that has the most of every feature, counting none beyond its group's mean.
        covered = sum((entry.by_member.clamp(max=entry.mean) for entry in entries), torch.zeros(len(names)))
        donors[group] = max(shown[group], key=lambda member: float(covered[names.index(member)]))
    return shortlists, donors


def _clear_of_the_others(headroom: Tensor, sizes: list[int], clearance: float) -> Tensor:
    """By group and feature: whether it stays well below firing on every other group. Rows come group by group."""
    by_group = headroom[: sum(sizes)].split(sizes)
    near = torch.stack([rows.mean(0) + clearance * rows.std(0, correction=0) > 0 for rows in by_group])
    near_on_others = near.sum(0) - near.int()
    return near_on_others == 0


@dataclass
class _Search:
    engine: FastEngine
    method: Experiment
    members: dict[str, list[str]]
    settings: Settings

    def run(self, shortlists: Supernodes) -> Supernodes:
        rng, limit = random.Random(self.settings.seed), self.settings.features
        chosen = {
            group: shortlist[: max(1, limit - self.settings.rounds)]
            for group, shortlist in shortlists.items()
        }
        for _ in range(self.settings.rounds):
            options = {group: self._options(chosen[group], shortlists[group]) for group in chosen}
            requests: dict[tuple[str, int], list[Request]] = {}
            for group in chosen:
                probes = self._probes(group, list(chosen), rng)
                for i, option in enumerate(options[group]):
                    requests[group, i] = [self._swap(*probe, chosen | {group: option}) for probe in probes]
            measured = iter(self.engine.margins([r for batch in requests.values() for r in batch]))
            scores = {
                key: fmean(_score(*next(measured).values()) for _ in batch) for key, batch in requests.items()
            }
            best = {
                group: max(range(len(options[group])), key=lambda i: scores[group, i]) for group in chosen
            }
            if not any(best.values()):
                break
            chosen = {group: options[group][i] for group, i in best.items()}
        return chosen

    def _options(self, chosen: Sequence[Feature], shortlist: Sequence[Feature]) -> list[tuple[Feature, ...]]:
        """No change, which wins a tie, then each single addition and removal."""
        added = [(*chosen, f) for f in shortlist if f not in chosen and len(chosen) < self.settings.features]
        dropped = [tuple(f for f in chosen if f != gone) for gone in chosen if len(chosen) > 1]
        return [tuple(chosen), *added, *dropped]

    def _probes(self, group: str, groups: list[str], rng: random.Random) -> list[tuple[str, str, str]]:
        others = [other for other in groups if other != group]
        into = [(m, other, group) for other in others for m in self.members[other]]
        out_of = [(m, group, other) for other in others for m in self.members[group]]
        n = self.settings.probes
        return rng.sample(into, min(n, len(into))) + rng.sample(out_of, min(n // 2, len(out_of)))

    def _swap(self, member: str, own: str, target: str, supernodes: Supernodes) -> Request:
        method = self.method
        edits = method.negation(own, of=supernodes[own]) + method.injection(target, of=supernodes[target])
        return method.request(member, "probe", edits, target)


def _score(margin: float) -> float:
    """Far-off swaps still point the way, without drowning the near ones; safe ones stop counting."""
    return -math.sqrt(math.log1p(math.exp(min(30, -margin))))
