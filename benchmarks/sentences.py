"""Seeded inputs for the benchmarks. Each call gives others, so that a lab remembers none."""

import random
from itertools import count
from typing import NamedTuple

import torch

from circuit_claims import Tokens

_NAMES = (
    "John Mary Tom James Paul Anna Mark David Sarah Peter Laura Kate Jack Alice Bob Frank Henry Jane Sam Dan"
)
_OPENINGS, _PLACES = (
    ["When", "After", "While", "As"],
    ["store", "park", "school", "office", "station", "garden"],
)
WORDS = _OPENINGS + [
    f" {word}" for word in [*_NAMES.split(), *_PLACES, "and", "went", "to", "the", "gave", "a", "drink"]
]
_STARTS = [
    "{} opened the letter from {}, and",
    "According to {} and {}, the experiment",
    "The recipe that {} gave to {} begins with",
    "Dear {}, I met {} last week and",
    "{} asked {} why rivers flood. The reason is",
    "In the final, {} passed to {}, who",
    "The company that {} founded with {} makes",
    "{} never agreed with {} about",
]
_seeds = count()


class Pairs(NamedTuple):
    prompts: list[str]
    donors: list[str]
    answers: list[list[str]]


def indirect_objects(size, donor="subject"):
    """The donor has the other name as its subject, or with "names" three other names, as in the IOI paper."""
    draw, pairs = random.Random(next(_seeds)), Pairs([], [], [])
    for _ in range(size):
        a, b, *others = draw.sample(_NAMES.split(), 5)
        template = (
            f"{draw.choice(_OPENINGS)} {{}} and {{}} went to the {draw.choice(_PLACES)}, {{}} gave a drink to"
        )
        pairs.prompts.append(template.format(a, b, a))
        pairs.donors.append(template.format(*((a, b, b) if donor == "subject" else others)))
        pairs.answers.append([f" {b}", f" {a}"])
    return pairs


def openings(size):
    """Beginnings of sentences, for a model to go on with."""
    draw = random.Random(next(_seeds))
    return [start.format(*draw.sample(_NAMES.split(), 2)) for start in draw.sample(_STARTS, size)]


def unrelated(size, length):
    """Random ids, so that no two share a beginning."""
    draw = random.Random(next(_seeds))
    return [Tokens(draw.sample(range(300, 20_000), length)) for _ in range(size)]


def ids(lab, prompts):
    engine = lab.engine()
    return torch.tensor([engine.vocabulary.prompt(prompt) for prompt in prompts], device=engine.device)


def answer_ids(lab, answers):
    engine = lab.engine()
    return torch.tensor(
        [[engine.vocabulary.encode(a)[0] for a in pair] for pair in answers], device=engine.device
    )
