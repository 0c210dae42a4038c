"""Prompts that Hypothesis draws from the study's `variation`, and shrinks if one breaks selectivity."""

import random
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from itertools import count, takewhile
from typing import TYPE_CHECKING, NamedTuple

from hypothesis import HealthCheck, find, settings
from hypothesis import strategies as st
from hypothesis.errors import NoSuchExample

from circuit_claims.errors import NotTested
from circuit_claims.lab.lab import Lab
from circuit_claims.lab.outcome import Outcome, every
from circuit_claims.lab.result import Result
from circuit_claims.spec.options import SEED
from circuit_claims.spec.request import Request
from circuit_claims.swap.experiment import experiment, label
from circuit_claims.swap.rules import selective

if TYPE_CHECKING:
    from circuit_claims.engine.fast import FastEngine

PROMPTS = 60


class Drawn(NamedTuple):
    member: str
    template: str


def _search(lab: Lab, condition: Callable[[Drawn], bool]) -> Drawn | None:
    """Seeded, so that two searches meet the same prompts in the same order."""
    study = experiment(lab).study
    variation = study.variation
    assert variation

    def build(examples: list[str], link: str, separator: str, member: str) -> Drawn:
        opening = "".join(f"{example}{link}{variation.examples[example]}{separator}" for example in examples)
        before, after = (text.replace("{", "{{").replace("}", "}}") for text in (opening, link.rstrip(" ")))
        return Drawn(member, f"{before}{{member}}{after}")

    examples = st.lists(st.sampled_from(list(variation.examples)), min_size=1, max_size=3, unique=True)
    parts = map(st.sampled_from, (variation.links, variation.separators, list(study.members)))
    limits = settings(
        max_examples=PROMPTS,
        database=None,
        derandomize=False,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    with suppress(NoSuchExample):
        return find(
            st.builds(build, examples, *parts), condition, settings=limits, random=random.Random(SEED)
        )
    return None


def _request(lab: Lab, drawn: Drawn, name: str | int) -> Request:
    method = experiment(lab)
    watch = method.watch(method.study.groups)
    return method.request(drawn.member, label("drawn", name), (), template=drawn.template, watch=watch)


def _judge(lab: Lab, member: str, result: Result) -> list[Outcome]:
    return [selective(lab, result, group) for group in experiment(lab).study.others(member)]


def _requests(lab: Lab, engine: "FastEngine") -> list[Request]:
    drawn: dict[Drawn, None] = {}
    _search(lab, lambda each: bool(drawn.setdefault(each)))  # only collects, so that they run as one batch
    requests = [_request(lab, each, i) for i, each in enumerate(drawn)]
    known = dict(zip(drawn, engine.watched(requests), strict=True))

    @cache
    def breaks(each: Drawn) -> bool:
        request = _request(lab, each, "probe")
        activations = known.get(each) or engine.watched([request])[0]
        unread = request.answered(
            activations=activations, prediction="", lead=None, top_tokens=(), answers={}, margins={}
        )
        return not all(_judge(lab, each.member, Result(unread)))

    smallest = _search(lab, breaks) if any(map(breaks, drawn)) else None
    return requests + ([_request(lab, smallest, "shrunk")] if smallest else [])


def stays_selective(lab: Lab) -> Outcome:
    members = experiment(lab).study.members
    results = lab.generated("drawn prompts", lambda engine: _requests(lab, engine))

    def named(name: str | int) -> list[tuple[str, Result]]:
        return [
            (member, result) for member in members if (result := results.get(member, label("drawn", name)))
        ]

    shrunk = named("shrunk")
    drawn = shrunk + [each for found in takewhile(bool, map(named, count())) for each in found]
    if not any(result.strength(members[member]) for member, result in drawn):
        raise NotTested("no supernode fires on any drawn prompt")
    outcomes, prompts = [], []
    for member, result in drawn:
        outcomes += (judged := _judge(lab, member, result))
        prompts += [repr(result.measurement.prompt)] * len(judged)
    outcome = every(outcomes, prompts, "on every drawn prompt, the other groups' supernodes stay off")
    return outcome.showing(shrunk=next((result.measurement.prompt for _, result in shrunk), None))
