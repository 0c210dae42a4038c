"""Chooses among the shortlisted features by gradient, on swaps between the training members.

Each feature has a score, and from that a weight between 0 and 1 with which it takes part in the edits. A group's
weights add up to at most its supernode's size, and sharpen step by step until each is 0 or 1.
"""

import math
import random
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from circuit_claims.engine.fast import FastEngine
from circuit_claims.engine.reading import finite
from circuit_claims.engine.rehearsal import Change, Features, Rehearsal, Take
from circuit_claims.models.dictionary import Neurons
from circuit_claims.progress import progress
from circuit_claims.spec.options import SEED
from circuit_claims.spec.request import Feature
from circuit_claims.swap.experiment import Experiment
from circuit_claims.swap.search.examples import Examples
from circuit_claims.swap.search.shortlist import Shortlist, ranks

_TARGETS = 3
"""In a step, each group lends a member that is swapped into this many others."""
_FEWEST_SWAPS, _SWAPS_AT_ONCE = 12, 48
"""In a step; and in one pass through the model."""
_REHEARSALS_KEPT = 4
_SOFTEST, _SHARPEST, _SHARP_FROM = 2.0, 0.02, 0.8
"""The range of scores over which a weight goes from 0 to 1, and the share of the steps in which that narrows."""
_FIRST_RATE, _LAST_RATE = 2.0, 0.2
"""How far a typical score moves in a step."""
_CAUTION = 2.0
"""The weight, in the loss, of a feature's risk of firing on another group."""
_PRICE = 0.03
"""What every score loses in a step, so that a feature that does no good drops out even where there is room."""
_UNLIKELY, _CONFOUNDING = 0.002, 0.3
"""The probability under which negation alone should leave the target's answer, and the weight of that in the loss."""
_MEMORY = 0.8
"""Of the running size of a group's gradient."""


class _Swap(NamedTuple):
    member: str
    own: int
    target: int


def _by_layer(features: Sequence[Feature]) -> Features:
    return {layer: [index for _, index in some] for layer, some in groupby(features, lambda f: f[0])}


class Trainer:
    def __init__(self, engine: FastEngine, method: Experiment, examples: Examples, listed: Shortlist) -> None:
        """`method` has the placement, and the donors. `listed` has only known groups' features."""
        self._engine, self._method, self._examples = engine, method, examples
        self._listed, self._random = listed, random.Random(SEED)
        self._features, self._known = _by_layer(listed.features), list(examples.training)
        self._same = torch.tensor(listed.features).unique(dim=0, return_inverse=True)[1]
        """Numbers the distinct features, since several groups may list one."""
        self._may_confound = method.study.is_small and isinstance(engine.dictionary, Neurons)
        """With so many to choose from and so few targets, neurons are found whose negation alone does the swap."""
        self._rehearsals: dict[tuple[_Swap, ...], Rehearsal] = {}
        self._donated = self._donations()

    def choose(self, size: int, steps: int) -> Bool[Tensor, " feature"]:
        owner = self._listed.owner
        scores = self._listed.strength / self._size_by_group(self._listed.strength)
        usual = torch.zeros_like(scores)
        with progress("training", steps) as bar:
            for step in range(steps):
                softness = max(_SHARPEST, _SOFTEST * (1 - step / (_SHARP_FROM * steps)))
                gradient = self._gradient(self._weights(scores, size, softness), step)
                latest = self._size_by_group(gradient).square()
                usual = _MEMORY * usual + (1 - _MEMORY) * latest if step else latest
                rate = _FIRST_RATE + (_LAST_RATE - _FIRST_RATE) * step / steps
                scores -= rate * (gradient / usual.sqrt() + _PRICE)
                bar.update()
        return (ranks(scores, owner) < size) & (scores > 0)

    def _sum_by_group(self, values: Float[Tensor, "*n feature"]) -> Float[Tensor, "*n group"]:
        totals = values.new_zeros(*values.shape[:-1], len(self._listed.groups))
        return totals.index_add(-1, self._listed.owner, values)

    def _size_by_group(self, values: Float[Tensor, " feature"]) -> Float[Tensor, " feature"]:
        """For each feature, the root mean square over its group."""
        mean_square = self._sum_by_group(values.square()) / self._sum_by_group(torch.ones_like(values))
        return mean_square[self._listed.owner].sqrt().clamp(min=1e-12)

    def _weights(self, scores: Tensor, size: int, softness: float) -> Float[Tensor, " feature"]:
        """Each rises from a floor, which is bisected until its group's weights add up to `size` at most."""

        def above(floors: Tensor) -> Tensor:
            return ((scores - floors[self._listed.owner]) / softness).clamp(0, 1)

        low = torch.zeros(len(self._listed.groups))
        high = low + scores.max().clamp(min=0)
        for _ in range(24):
            middle = (low + high) / 2
            too_many = self._sum_by_group(above(middle)) > size
            low, high = middle.where(too_many, low), high.where(too_many, middle)
        return above(high)

    def _gradient(self, weights: Tensor, step: int) -> Float[Tensor, " feature"]:
        weights, swaps = weights.requires_grad_(), list(dict.fromkeys(self._swaps(step)))
        for start in range(0, len(swaps), _SWAPS_AT_ONCE):
            some = tuple(swaps[start : start + _SWAPS_AT_ONCE])
            rehearsal = self._rehearsals.get(some) or self._rehearsal(some)
            # The power keeps hopeless swaps from drowning the near ones.
            loss = (0.05 - self._logprobs(rehearsal, some, weights)).pow(0.8)
            if self._may_confound:
                negated = self._logprobs(rehearsal, some, weights, injecting=False)
                loss = loss + _CONFOUNDING * (negated - math.log(_UNLIKELY)).relu()
            torch.autograd.backward(loss.sum() / len(swaps))
        assert weights.grad is not None
        return weights.grad + _CAUTION * self._listed.risk / len(self._listed.groups)

    def _swaps(self, step: int) -> Iterator[_Swap]:
        """Each group is a source and a target equally often."""
        members, count = list(self._examples.training.values()), len(self._known)
        targets, most = min(_TARGETS, count - 1), max(map(len, members))
        rounds = min(most, math.ceil(_FEWEST_SWAPS / (count * targets)))
        for turn in sorted((step * rounds + each) % most for each in range(rounds)):
            shifts = sorted(self._random.sample(range(1, count), targets))
            for own, some in enumerate(members):
                yield from (_Swap(some[turn % len(some)], own, (own + shift) % count) for shift in shifts)

    def _logprobs(
        self, rehearsal: Rehearsal, swaps: tuple[_Swap, ...], weights: Tensor, injecting: bool = True
    ) -> Float[Tensor, " swap"]:
        """Of each target's answer."""
        owner, scales = self._listed.owner, self._method.study.scales
        is_own = (owner == torch.tensor([swap.own for swap in swaps])[:, None])[rehearsal.take]
        is_target = (owner == torch.tensor([swap.target for swap in swaps])[:, None])[rehearsal.take]
        donations = [self._random.choice(self._donated[swap.target]) for swap in swaps]
        places = zip(rehearsal.take.tolist(), rehearsal.step.tolist(), strict=True)
        donated = torch.stack([donations[take][step] for take, step in places])
        injected = weights * is_target * injecting
        # Where both groups have a feature, the injection is the later edit, and wins.
        overridden = torch.zeros_like(injected).index_add(1, self._same, injected)[:, self._same]
        negated = weights * is_own * (1 - overridden)
        change = Change(negated + injected, scales.negate * is_own, scales.inject * donated * is_target)
        return finite(rehearsal.logprobs(Change(*(part.to(self._engine.device) for part in change))).cpu())

    def _rehearsal(self, swaps: tuple[_Swap, ...]) -> Rehearsal:
        method, vocabulary, takes = self._method, self._engine.vocabulary, []
        for member, _, target in swaps:
            prompt, answer = method.study.prompt(member), self._examples.answers[self._known[target]]
            [position] = vocabulary.positions(prompt, method.position(member))
            takes.append(Take(vocabulary.prompt(prompt), position, answer, method.placement.lasting))
        rehearsal = Rehearsal(self._engine, self._features, takes)
        if len(self._known) <= _TARGETS + 1 and len(self._rehearsals) < _REHEARSALS_KEPT:  # these recur
            self._rehearsals[swaps] = rehearsal
        return rehearsal

    def _donations(self) -> list[list[Float[Tensor, "step feature"]]]:
        """By group, what an injection may be given. A donor that is tested is not ours to look at: any stands in."""
        method, engine, donors, later = self._method, self._engine, [], {}
        for group, training in self._examples.training.items():
            donors.append([donor] if (donor := method.donor(group)) in training else training)
            answer = self._examples.answers[group] if method.placement.lasting else ()
            for member in donors[-1]:
                prompt = engine.vocabulary.prompt(method.study.prompt(member))
                later[member] = [prompt + answer[:step] for step in range(1, len(answer))]
        sequences, read = [tokens for some in later.values() for tokens in some], self._listed.activations[:0]
        if sequences:
            layers = engine.activations(sequences, self._features)
            read = torch.cat([activations[:, self._features[layer]] for layer, activations in layers], 1)
        in_answer = dict(zip(later, read.split([len(some) for some in later.values()]), strict=True))
        return [
            [torch.cat([self._listed.on([member]), in_answer[member]]) for member in some] for some in donors
        ]
