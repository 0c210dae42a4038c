"""Prompts that Hypothesis draws from the study's `variation`, and shrinks if one breaks selectivity."""

import random
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, Any

from hypothesis import HealthCheck, find, settings
from hypothesis import strategies as st
from hypothesis.errors import NoSuchExample

from circuit_claims.errors import NotTested
from circuit_claims.lab.lab import Lab
from circuit_claims.lab.outcome import Outcome, Result, every
from circuit_claims.spec.request import Request
from circuit_claims.swap.protocol import SEED
from circuit_claims.swap.trial import selective

if TYPE_CHECKING:
    from circuit_claims.engine.fast import FastEngine

PROMPTS = 60
Drawn = tuple[str, str]
"""A member and its prompt."""


def _search(lab: Lab, condition: Callable[[Drawn], bool]) -> Drawn | None:
    """Seeded, so that two searches meet the same prompts in the same order."""
    variation = lab.study.variation
    assert variation

    def build(examples: list[str], link: str, separator: str, member: str) -> Drawn:
        opening = "".join(f"{example}{link}{variation.examples[example]}{separator}" for example in examples)
        return member, f"{opening}{member}{link.rstrip(' ')}"

    examples = st.lists(st.sampled_from(list(variation.examples)), min_size=1, max_size=3, unique=True)
    parts = map(st.sampled_from, (variation.links, variation.separators, list(lab.study.members)))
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


def _request(lab: Lab, drawn: Drawn, label: str) -> Request:
    watch = lab.protocol.watch(*lab.study.groups)
    return lab.protocol.request(drawn[0], f"drawn:{label}", (), prompt=drawn[1], watch=watch)


def _judge(lab: Lab, result: Result) -> list[Outcome]:
    own = lab.study.members[result.measurement.member or ""]
    return [selective(lab, result, group) for group in lab.study.groups if group != own]


def stays_selective(lab: Lab) -> Outcome:
    def build(engine: "FastEngine") -> list[Request]:
        drawn: dict[Drawn, None] = {}
        _search(
            lab, lambda each: bool(drawn.setdefault(each))
        )  # only collects, so that they run as one batch
        requests = [_request(lab, each, str(i)) for i, each in enumerate(drawn)]
        known = dict(zip(drawn, engine.watched(requests), strict=True))

        @cache
        def breaks(each: Drawn) -> bool:
            request = _request(lab, each, "")
            activations = known.get(each) or engine.watched([request])[0]
            unread: Any = {"prediction": "", "lead": None, "top_tokens": (), "answers": {}, "margins": {}}
            return not all(_judge(lab, Result(request.answered(activations=activations, **unread))))

        smallest = _search(lab, breaks) if any(map(breaks, drawn)) else None
        return requests + ([_request(lab, smallest, "shrunk")] if smallest else [])

    batch = lab.generated("drawn:", build)
    results = [item for member in lab.study.members for item in batch.under(member, "drawn:").items()]
    results.sort(key=lambda item: item[0] != "shrunk")
    if not any(r.strength(lab.study.members[r.measurement.member or ""]) for _, r in results):
        raise NotTested("no supernode fires on any drawn prompt")
    labelled = [(repr(r.measurement.prompt), outcome) for _, r in results for outcome in _judge(lab, r)]
    rule = "on every drawn prompt, the other groups' supernodes stay off"
    shrunk = results[0][1].measurement.prompt if results[0][0] == "shrunk" else None
    return every([o for _, o in labelled], [label for label, _ in labelled], rule).showing(shrunk=shrunk)
