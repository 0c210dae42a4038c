"""Tries the simplest edit first, and tests each try on discovery members that it was not trained on."""

import random
from functools import reduce
from itertools import compress
from statistics import fmean
from typing import NamedTuple

from circuit_claims.engine.fast import FastEngine
from circuit_claims.lab.result import Result
from circuit_claims.models.dictionary import Transcoders
from circuit_claims.spec.options import SEED
from circuit_claims.spec.request import Feature
from circuit_claims.spec.subject import ForStudy, Placement, Quality
from circuit_claims.swap.experiment import Experiment, position_of
from circuit_claims.swap.search.examples import Baselines, Examples, split
from circuit_claims.swap.search.mask import Trainer
from circuit_claims.swap.search.settings import TRAINED_FEATURES, Settings, usual_size
from circuit_claims.swap.search.shortlist import ranks, shortlist
from circuit_claims.swap.study import POSTS_EDIT, SwapStudy

_MOST_SWAPS = 200
"""On which a try is tested."""
_SAFE_MARGIN = 1.0
"""A swap whose answer leads by this much in log-probability scores in full."""
_GOOD_ENOUGH, _GOOD_ENOUGH_IF_LARGE = 0.9, 0.4
"""The score that ends a search. In a large study, training at the member's token takes many minutes."""
_BETTER = 0.05
"""By how much a later try's score must beat a simpler one's."""
_STEPS = {"last": 24, "member": 10}
"""At the member's token each step runs through every layer."""
_SHORTLISTED = 6
"""How many times a supernode's size its shortlist is."""


class _Try(NamedTuple):
    method: Experiment
    worked: int
    swaps: int
    score: float
    """From 0 to 1. It tells a safe swap from a narrow one, since there may be only a few."""


def discover(
    engine: FastEngine,
    study: SwapStudy,
    baselines: Baselines,
    settings: Settings,
    only: Placement | None = None,
) -> ForStudy:
    """Looks at the study's discovery members alone, and returns its best try, however poor.

    It chooses the edit too, unless the study pins one or `only` gives one.
    """
    nothing = dict(ForStudy(supernodes=dict.fromkeys(study.groups, ()), edit=only or POSTS_EDIT))
    blank, examples = Experiment(study, engine.subject.model_copy(update=nothing)), split(study, baselines)
    best = _search(engine, blank, examples, settings, POSTS_EDIT if study.edit else only)
    seen = {member for members in study.looked_at.values() for member in members}
    quality = Quality(
        right=len(baselines.right),
        members=len(seen),
        worked=best.worked,
        swaps=best.swaps,
        left_out=tuple(member for members in examples.left_out.values() for member in members),
    )
    seen.update(engine.dictionary.trained_on())
    return ForStudy(
        supernodes=best.method.subject.supernodes,
        donors=best.method.subject.donors,
        edit=best.method.placement,
        search=quality,
        seen=tuple(member for member in study.members if member in seen),
    )


def _search(
    engine: FastEngine, blank: Experiment, examples: Examples, settings: Settings, only: Placement | None
) -> _Try:
    """At the last token; failing that at the member's; failing that, the better of those with twice the features."""
    study, best = blank.study, _Try(blank, 0, 0, -1.0)
    if len(examples.training) < 2:
        return best

    def attempt(placement: Placement, size: int) -> _Try:
        trained = _train(engine, blank.varied(edit=placement), examples, size, settings.contrasts)
        # Features that were trained to last may do as well without, which proves more.
        simpler = [trained.varied(edit=POSTS_EDIT)] if placement.lasting and not only else []
        return reduce(_better, (_test(engine, method, examples) for method in (*simpler, trained)))

    enough = _GOOD_ENOUGH if study.is_small else _GOOD_ENOUGH_IF_LARGE
    size = settings.features or usual_size(isinstance(engine.dictionary, Transcoders))
    placements = [only] if only else _placements(engine, study, examples)
    for placement in placements:
        if (best := _better(best, attempt(placement, size))).score >= enough:
            return best
    if settings.features or size not in map(len, best.method.subject.supernodes.values()):
        return best
    again = next(placement for placement in placements if placement.at == best.method.placement.at)
    return _better(best, attempt(again, 2 * size))


def _better(simpler: _Try, later: _Try) -> _Try:
    return later if later.score > simpler.score + _BETTER else simpler


def _placements(engine: FastEngine, study: SwapStudy, examples: Examples) -> list[Placement]:
    at_last = Placement(at="last", lasting=any(len(answer) > 1 for answer in examples.answers.values()))
    at_member, [member, *_] = Placement(at="member"), next(iter(examples.training.values()))
    prompt, position = study.prompt(member), position_of(at_member, study.template, member)
    ends_at_member = engine.vocabulary.up_to(prompt, position) == engine.vocabulary.prompt(prompt)
    return [at_last] if ends_at_member else [at_last, at_member]


def _train(
    engine: FastEngine, method: Experiment, examples: Examples, size: int, contrasts: bool
) -> Experiment:
    study, shown = method.study, examples.training | examples.unknown
    listed = shortlist(engine, method, examples, _SHORTLISTED * max(size, TRAINED_FEATURES), contrasts)
    method = method.varied(
        donors={g: listed.typical(g, shown[g]) for g in study.groups if not study.fixed_donor(g)}
    )
    supernodes: dict[str, tuple[Feature, ...]] = dict.fromkeys(study.groups, ())
    chosen, is_known = ranks(listed.strength, listed.owner) < size, listed.owner < len(examples.training)
    if is_known.any():  # an unknown group keeps its strongest
        trainer = Trainer(engine, method, examples, listed.where(is_known))
        chosen[is_known] = trainer.choose(size, _STEPS[method.placement.at])
    for feature, owner in compress(zip(listed.features, listed.owner.tolist(), strict=True), chosen.tolist()):
        supernodes[listed.groups[owner]] += (feature,)
    return method.varied(supernodes=supernodes)


def _test(engine: FastEngine, method: Experiment, examples: Examples) -> _Try:
    """On the members that were left out; or if there are too few to leave any out, on the training members."""
    study, rng, requests = method.study, random.Random(SEED), []
    members = examples.left_out if any(examples.left_out.values()) else examples.training
    swaps = [(m, own, other) for own in members for m in members[own] for other in members if other != own]
    for member, own, other in rng.sample(swaps, min(len(swaps), _MOST_SWAPS)):
        donor = method.donor(other)
        donor = donor if donor in study.looked_at[other] else rng.choice(examples.training[other])
        edits = method.negation(own) + method.injection(other, donor=donor)
        requests.append(method.request(member, "test", edits, other))
    scores = []
    for request, measured in zip(requests, engine.measure(requests, study.answers), strict=True):
        outcome = Result(measured).predicts(*request.answers)
        margin = Result(measured).margin(request.answers[0]) or 0.0
        scores.append(0.5 + 0.5 * min(1.0, max(0.0, margin) / _SAFE_MARGIN) if outcome.holds else 0.0)
    return _Try(method, sum(score > 0 for score in scores), len(scores), fmean(scores))
