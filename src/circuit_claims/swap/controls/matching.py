"""Edits that are as large as the supernodes' own, layer by layer, but made of something else."""

import math
import random
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from circuit_claims import SEED, Edit, Lab, Request, Steer
from circuit_claims.swap.experiment import Condition, Donors, Experiment, label, tokens_up_to

_TRIES_A_DRAW = 10


class LayerEdit(NamedTuple):
    """What an edit does in one layer: how many features it changes, and the vector that it adds."""

    features: int
    vector: np.ndarray


class ToMatch(NamedTuple):
    """A supernode's edit of a member, which sets it to a multiple of its activations on `source`."""

    sizes: dict[int, LayerEdit]
    member: str
    source: Donors
    scales: dict[tuple[int, tuple[int, ...]], float | None]
    """Those found so far, by layer and features. Few features are active, so the same are often drawn again."""

    @property
    def donors(self) -> Donors:
        return () if self.source == (self.member,) else self.source


class Drawn(NamedTuple):
    """Random features of one layer, in place of the supernode's."""

    layer: int
    features: tuple[int, ...]
    scale: float
    donors: Donors


class Matcher:
    """Knows every feature's clean activation, in the supernodes' layers, on each member and each group's donors."""

    def __init__(self, lab: Lab, method: Experiment) -> None:
        """`lab` records nothing."""
        self.method, study = method, method.study
        sources = list(
            dict.fromkeys([*((member,) for member in study.members), *map(method.donors, study.groups)])
        )
        names = list(dict.fromkeys(name for source in sources for name in source))
        self._dictionary = dictionary = lab.dictionary
        self._taken = {f for group in study.groups for f in method.subject.supernode(group)}
        self._activations, self._directions, self._columns = {}, {}, {}
        self._row = {source: i for i, source in enumerate(sources)}
        prompts = [tokens_up_to(lab, method.placement, study.template, name) for name in names]
        sites = {layer: dictionary.input_site(layer) for layer in method.subject.layers}
        self._scales: dict[tuple[int, str], float] = {}
        """By layer and member, what multiplies an edit where the dictionary normalizes its input."""
        for layer, inputs in lab.read(prompts, site=sites).items() if sites else ():
            activations = dictionary.encode(layer, inputs)
            features = sorted(
                {*np.flatnonzero(activations.any(0)).tolist()} | {i for at, i in self._taken if at == layer}
            )
            self._columns[layer] = {feature: column for column, feature in enumerate(features)}
            by_name = dict(zip(names, activations[:, features], strict=True))
            self._activations[layer] = np.array([np.mean([by_name[n] for n in each], 0) for each in sources])
            self._directions[layer] = dictionary.directions(layer, features)
            scales = dictionary.output_scales(layer, inputs).tolist()
            self._scales |= {(layer, name): scale for name, scale in zip(names, scales, strict=True)}
        self._pools: dict[tuple[int, Donors], list[int]] = {}

    def _written(self, layer: int, features: Sequence[int], source: Donors) -> np.ndarray:
        """What these features write, at their mean clean activations on `source`."""
        columns = [self._columns[layer][feature] for feature in features]
        written: np.ndarray = (
            self._activations[layer][self._row[source], columns] @ self._directions[layer][columns]
        )
        return written

    def vectors(self, group: str, member: str, source: Donors, scale: float) -> dict[int, LayerEdit]:
        """By layer, for an edit that sets the supernode to `scale` times its activations on `source`."""
        changed: dict[int, list[int]] = defaultdict(list)
        for layer, feature in self.method.subject.supernode(group):
            column = self._activations[layer][:, self._columns[layer][feature]]
            if scale * column[self._row[source]] != column[self._row[member,]]:
                changed[layer].append(feature)
        return {
            layer: LayerEdit(
                len(features),
                scale * self._written(layer, features, source) - self._written(layer, features, (member,)),
            )
            for layer, features in changed.items()
        }

    def _pool(self, layer: int, source: Donors) -> list[int]:
        if (layer, source) not in self._pools:
            row = self._activations[layer][self._row[source]]
            columns = self._columns[layer].items()
            self._pools[layer, source] = [f for f, c in columns if row[c] and (layer, f) not in self._taken]
        return self._pools[layer, source]

    def _scale(self, layer: int, features: Sequence[int], like: ToMatch) -> float | None:
        """At which these features add as long a vector as the supernode does in this layer, if any."""
        target, current = (self._written(layer, features, name) for name in (like.source, (like.member,)))
        vector = like.sizes[layer].vector
        # Solves |scale * target - current| = |vector|: the lower root negates, the upper injects.
        a, b = float(target @ target), float(target @ current)
        c = float(current @ current - vector @ vector)
        if a == 0 or b * b < a * c:
            return None
        return round((b + math.copysign(math.sqrt(b * b - a * c), 1 if like.donors else -1)) / a, 3)

    def _draw(self, like: ToMatch, rng: random.Random, avoid: Sequence[Drawn] = ()) -> list[Drawn] | None:
        """Other features, active on the source, that match the supernode's edit. None if these draws cannot."""
        drawn, used = [], {each.layer: each.features for each in avoid}
        for layer, (count, _) in like.sizes.items():
            pool = [f for f in self._pool(layer, like.source) if f not in used.get(layer, ())]
            if len(pool) < count:
                return None
            features = tuple(sorted(rng.sample(pool, count)))
            if (layer, features) not in like.scales:
                like.scales[layer, features] = self._scale(layer, features, like)
            if (scale := like.scales[layer, features]) is None:
                return None
            drawn.append(Drawn(layer, features, scale, like.donors))
        return drawn

    def _draws(
        self, negation: ToMatch, injection: ToMatch, count: int, rng: random.Random
    ) -> list[list[Drawn]]:
        """That many, or none."""
        if any(
            len(self._pool(layer, like.source)) < size.features
            for like in (negation, injection)
            for layer, size in like.sizes.items()
        ):
            return []
        found = []
        for _ in range(count * _TRIES_A_DRAW):
            first = self._draw(negation, rng)
            second = self._draw(injection, rng, first or ())
            if first is not None and second is not None and first + second:
                found.append(first + second)
            if len(found) == count:
                return found
        return []

    def random_requests(self, draws: int) -> list[Request]:
        method, requests = self.method, []

        @cache
        def edit(drawn: Drawn) -> Edit:
            return method.edit(tuple((drawn.layer, f) for f in drawn.features), drawn.scale, drawn.donors)

        for member, own in method.study.members.items():
            sizes = self.vectors(own, member, (member,), method.study.scales.negate)
            negation = ToMatch(sizes, member, (member,), {})
            for group in method.study.groups:
                rng, donors = random.Random(f"{SEED}:{member}:{group}"), method.donors(group)
                sizes = {} if group == own else self.vectors(group, member, donors, method.placement.scale)
                condition = Condition("negate" if group == own else "swap", group)
                requests += [
                    method.request(member, condition.random_label(i), tuple(map(edit, drawn)), group)
                    for i, drawn in enumerate(
                        self._draws(negation, ToMatch(sizes, member, donors, {}), draws, rng)
                    )
                ]
        return requests

    def mean_difference_requests(self) -> list[Request]:
        """Taken and added where the features write. The means are over discovery members, or else the tested ones."""
        method, requests, lasting = self.method, [], self.method.placement.lasting
        prompts = {
            n: tuple(map(method.as_far_as_edited, g.discovery or g.members))
            for n, g in method.study.groups.items()
        }
        for member, other in method.study.pairs:
            own = method.study.members[member]
            parts = [
                self.vectors(own, member, (member,), method.study.scales.negate),
                self.vectors(other, member, method.donors(other), method.placement.scale),
            ]
            steers = []
            for layer in sorted({layer for part in parts for layer in part}):
                norm = float(np.linalg.norm(sum(part[layer].vector for part in parts if layer in part)))
                site, norm = self._dictionary.output_site(layer), round(norm * self._scales[layer, member], 3)
                steers.append(
                    Steer(site=site, toward=prompts[other], away=prompts[own], norm=norm, lasting=lasting)
                )
            requests.append(method.request(member, label("mean-difference", other), tuple(steers), other))
        return requests
