"""Greedy continuations, a token at a time for all prompts together, with keys and values kept between tokens."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

from circuit_claims.engine.fast import FastEngine
from circuit_claims.engine.readout.answers import Query, Step
from circuit_claims.models.checkpoint import Checkpoint
from circuit_claims.models.config import read_settings
from circuit_claims.models.tokens import Ids
from circuit_claims.spec.request import Measurement, Request

_STEPS_KEPT = 16
"""More than nearly any first word takes."""


class Generated(NamedTuple):
    text: str
    measurement: Measurement
    """Of its first word, as `measure` gives it. An edit is idle only if it was so at every token."""


def generate(engine: FastEngine, requests: Sequence[Request], most: int) -> list[Generated]:
    """Each stops after `most` tokens, or before one that ends a text."""
    runs, ends = engine.resolve(requests), _end_tokens(engine.checkpoint)

    def run(some: slice) -> list[Generated]:
        batch, texts = engine.batch(runs[some]), [Ids()] * len(requests[some])
        going, known = list(range(len(texts))), dict[Query, Step]()

        def ask(queries: list[Query]) -> list[Step]:
            """The first word is read from the steps that the text has taken already."""
            new = [query for query in queries if query not in known]
            found = dict(zip(new, batch.ask(new, top=1) if new else (), strict=True))
            known.update({query: step for query, step in found.items() if len(query.tokens) < _STEPS_KEPT})
            return [known.get(query) or found[query] for query in queries]

        for _ in range(most):
            if not going:
                break
            steps = ask([Query(run, texts[run], wanted=()) for run in going])
            chosen = {
                run: step.ids[0] for run, step in zip(going, steps, strict=True) if step.ids[0] not in ends
            }
            for run in (going := list(chosen)):
                texts[run] += (chosen[run],)
            done(len(texts))
        idle, read = batch.idle_edits(), engine.reader().read(requests[some], ask)
        return [
            Generated(
                engine.vocabulary.continuation(tokens),
                request.answered(**first, activations={}, idle_edits=its),
            )
            for request, tokens, first, its in zip(requests[some], texts, read, idle, strict=True)
        ]

    with engine.working("generating", most * len(requests)) as done:
        return list(chain.from_iterable(engine.in_batches(runs, run, lambda _: None, further=most)))


def _end_tokens(checkpoint: Checkpoint) -> set[int]:
    """A chat model often names its end of turn only in generation_config.json."""
    named = [checkpoint.vocabulary.tokenizer.eos_token_id, checkpoint.config.eos_token_id]
    if path := checkpoint.weights_source.at_hand("generation_config.json"):
        named.append(read_settings(checkpoint.weights_source, path).get("eos_token_id"))
    return {id for ids in named for id in (ids if isinstance(ids, list) else [ids]) if isinstance(id, int)}
