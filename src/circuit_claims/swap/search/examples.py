"""What a search learns from: the discovery members that the model gets right, less some that it is tested on."""

from typing import NamedTuple

from circuit_claims.engine.fast import FastEngine
from circuit_claims.lab.result import Result
from circuit_claims.models.tokens import Tokens
from circuit_claims.spec.request import Measurement, Request
from circuit_claims.swap.study import SwapStudy

_LEFT_OUT = 3
"""One in this many of a group's right members is left out of training, rounded down."""
_MOST_LEFT_OUT_OF_A_LARGE_STUDY = 1
_SHOWN_OF_AN_UNKNOWN_GROUP = 3


class Baselines(NamedTuple):
    """Of the members that a search may look at."""

    measured: list[Measurement]
    right: set[str]
    answers: dict[str, Tokens]
    """As the model spells them, for the *known* groups: those with at least one member right."""


class Examples(NamedTuple):
    """By group. All but `unknown` have the known groups."""

    answers: dict[str, Tokens]
    training: dict[str, list[str]]
    left_out: dict[str, list[str]]
    unknown: dict[str, list[str]]
    """A few members of each other group. No answer guides a search there, so only their activations are used."""


def measure_baselines(engine: FastEngine, study: SwapStudy) -> Baselines:
    asked = [(member, group) for group, members in study.looked_at.items() for member in members]
    requests = [
        Request(member=member, prompt=study.prompt(member), answers=(study.groups[group].answer,), top=1)
        for member, group in asked
    ]
    baselines = Baselines(engine.measure(requests, study.answers), set(), {})
    for (member, group), measured in zip(asked, baselines.measured, strict=True):
        if Result(measured).predicts(answer := study.groups[group].answer):
            baselines.right.add(member)
            baselines.answers.setdefault(group, _spelling(engine, measured, answer))
    return baselines


def split(study: SwapStudy, baselines: Baselines) -> Examples:
    examples = Examples({}, {}, {}, {})
    for group, members in study.looked_at.items():
        right = [member for member in members if member in baselines.right]
        if not right or group not in baselines.answers:
            examples.unknown[group] = list(members[:_SHOWN_OF_AN_UNKNOWN_GROUP])
            continue
        count = len(right) // _LEFT_OUT
        count = count if study.is_small else min(count, _MOST_LEFT_OUT_OF_A_LARGE_STUDY)
        # People list the best-known members first, so neither end of the list is typical.
        left_out = [member for member in right if member != study.fixed_donor(group)][1::2][:count]
        examples.answers[group], examples.left_out[group] = baselines.answers[group], left_out
        examples.training[group] = [member for member in right if member not in left_out]
    return examples


def _spelling(engine: FastEngine, baseline: Measurement, answer: str) -> Tokens:
    spellings = engine.vocabulary.spellings(baseline.prompt, answer)
    return next((tokens for tokens in spellings if tokens[0] == baseline.top_tokens[0].id), spellings[0])
