"""Holds a rehearsal to the engine's own measurement of the same edits."""

import pytest
import torch

from circuit_claims import Edit, Request
from circuit_claims.engine.batch import Batch
from circuit_claims.engine.reading import Query
from circuit_claims.engine.rehearsal import Change, Rehearsal, Take

CASES = [("some text", 3, (40, 41, 42)), ("some more", 9, (43,)), ("some text", 9, (44, 41))]


def measured(engine, edits, prompt, answer):
    batch = Batch(engine, engine.network, engine.resolve([Request(prompt=prompt, edits=edits)]))
    steps = batch.ask([Query(0, answer[:step], (token,)) for step, token in enumerate(answer)], top=1)
    return sum(step.wanted[token] for step, token in zip(steps, answer, strict=True))


def assert_rehearses(engine, features, lasting):
    """The first feature is set to 2, the last is left alone, and the others are scaled by -3."""
    first, *scaled, _ = listed = [(layer, index) for layer, some in features.items() for index in some]
    takes = [Take(engine.vocabulary.prompt(prompt), at, answer, lasting) for prompt, at, answer in CASES]
    rehearsal = Rehearsal(engine, features, takes)
    weight, scale, given = torch.zeros(3, len(rehearsal.take), len(listed), device=engine.device)
    clean = rehearsal.logprobs(Change(weight, scale, given)).tolist()
    weight[:, :-1], scale[:, 1:], given[:, 0] = 1, -3, 2
    edited = rehearsal.logprobs(Change(weight, scale, given)).tolist()
    for (prompt, at, answer), before, after in zip(CASES, clean, edited, strict=True):
        where = {"position": at, "lasting": lasting}
        edits = [Edit(features=[first], value=2, **where), Edit(features=scaled, scale=-3, **where)]
        assert before == pytest.approx(measured(engine, [], prompt, answer), abs=1e-4)
        assert after == pytest.approx(measured(engine, edits, prompt, answer), abs=1e-4)
    assert max(abs(before - after) for before, after in zip(clean, edited, strict=True)) > 1e-2
