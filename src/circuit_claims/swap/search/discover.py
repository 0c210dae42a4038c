"""Tries the simplest edit first, and tests each try on discovery members that it was not trained on."""

import random
from collections.abc import Iterator
from statistics import fmean
from typing import NamedTuple

from circuit_claims.engine.fast import FastEngine
from circuit_claims.lab.result import Result
from circuit_claims.models.dictionary import Transcoders
from circuit_claims.spec.request import Feature
from circuit_claims.spec.subject import ForStudy, Placement, Quality
from circuit_claims.swap.experiment import Experiment, position_of
from circuit_claims.swap.search.examples import Baselines, Examples, split
from circuit_claims.swap.search.mask import Trainer
from circuit_claims.swap.search.settings import Settings
from circuit_claims.swap.search.shortlist import shortlist
from circuit_claims.swap.study import POSTS_EDIT, SwapStudy

_MOST_SWAPS = 200
"""On which a try is tested."""
_SAFE_MARGIN = 1.0
"""A swap whose answer leads by this much in log-probability scores in full."""
_GOOD_ENOUGH, _GOOD_ENOUGH_IF_LARGE = 0.9, 0.4
"""The score that ends a search. In a large study, training at the member's token takes many minutes."""
_BETTER = 0.05
"""By how much a later try's score must beat a simpler one's."""
_MEMBER_STEPS, _LARGE_STEPS = 0.65, 1.5
"""Factors on the number of steps. At the member's token each is slow; in a large study each sees few of the pairs."""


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
    best = _Try(blank, 0, 0, -1.0)
    for placement, alternatives in _trainings(engine, study, examples, POSTS_EDIT if study.edit else only):
        trained = _train(engine, blank.varied(edit=placement), examples, settings)
        for each in (*alternatives, placement):
            latest = _test(engine, trained.varied(edit=each), examples)
            best = latest if latest.score > best.score + _BETTER else best
        if best.score >= (_GOOD_ENOUGH if study.is_small else _GOOD_ENOUGH_IF_LARGE):
            break
    seen = {member for members in study.looked_at.values() for member in members}
    quality = Quality(
        right=len(baselines.right),
        members=len(seen),
        worked=best.worked,
        swaps=best.swaps,
        left_out=tuple(member for members in examples.left_out.values() for member in members),
    )
    if isinstance(engine.dictionary, Transcoders):
        seen.update(engine.dictionary.files.config.corpus_members)
    return ForStudy(
        supernodes=best.method.subject.supernodes,
        donors=best.method.subject.donors,
        edit=best.method.placement,
        search=quality,
        seen=tuple(member for member in study.members if member in seen),
    )


def _trainings(
    engine: FastEngine, study: SwapStudy, examples: Examples, only: Placement | None
) -> Iterator[tuple[Placement, list[Placement]]]:
    """The edits to train for, in turn. With each come simpler ones, which the same features may serve."""
    if len(examples.training) < 2:
        return
    if only:
        yield only, []
        return
    if any(len(answer) > 1 for answer in examples.answers.values()):
        yield Placement(at="last", lasting=True), [POSTS_EDIT]
    else:
        yield POSTS_EDIT, []
    at_member, [member, *_] = Placement(at="member"), next(iter(examples.training.values()))
    prompt, position = study.prompt(member), position_of(at_member, study.template, member)
    if engine.vocabulary.up_to(prompt, position) != engine.vocabulary.prompt(prompt):
        yield at_member, []


def _train(engine: FastEngine, method: Experiment, examples: Examples, settings: Settings) -> Experiment:
    size, study = settings.size(isinstance(engine.dictionary, Transcoders)), method.study
    listed = shortlist(engine, method, examples, settings, settings.shortlisted * max(size, settings.trained))
    shown = examples.training | examples.unknown
    method = method.varied(
        donors={g: listed.typical(g, shown[g]) for g in study.groups if not study.fixed_donor(g)}
    )
    supernodes: dict[str, tuple[Feature, ...]] = dict.fromkeys(study.groups, ())
    if listed.features:
        factor = _MEMBER_STEPS if method.placement.at == "member" else 1 if study.is_small else _LARGE_STEPS
        chosen = Trainer(engine, method, examples, listed, settings).choose(
            size, round(factor * settings.steps)
        )
        for place in chosen.nonzero()[:, 0].tolist():
            supernodes[listed.groups[int(listed.owner[place])]] += (listed.features[place],)
    return method.varied(supernodes=supernodes)


def _test(engine: FastEngine, method: Experiment, examples: Examples) -> _Try:
    """On the members that were left out; or if there are too few to leave any out, on the training members."""
    study, rng, requests = method.study, random.Random(0), []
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
