"""Greedy continuations, for all prompts together, with keys and values kept between tokens."""

from collections.abc import Collection, Sequence
from itertools import chain
from typing import NamedTuple

from circuit_claims.engine.batch import Batch
from circuit_claims.engine.fast import FastEngine
from circuit_claims.engine.readout.answers import Query, Step
from circuit_claims.engine.readout.guesses import CHEAP_ROWS, guess
from circuit_claims.models.checkpoint import Checkpoint
from circuit_claims.models.config import most_positions, read_settings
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
    runs, ends = engine.with_means(engine.resolve(requests)), _end_tokens(engine.checkpoint)

    def run(some: slice) -> list[Generated]:
        batch = engine.batch(runs[some])
        writer = _Writer(batch, most, ends)
        while writer.going:
            done(writer.advance())
        idle, read = batch.idle_edits(), engine.reader().read(requests[some], writer.ask)
        return [
            Generated(
                engine.vocabulary.continuation(tokens),
                request.answered(**first, activations={}, idle_edits=its),
            )
            for request, tokens, first, its in zip(requests[some], writer.texts, read, idle, strict=True)
        ]

    with engine.working("generating", most * len(requests)) as done:
        return list(chain.from_iterable(engine.in_batches(runs, run, lambda _: None, further=most)))


class _Writer:
    """The texts of one batch."""

    def __init__(self, batch: Batch, most: int, ends: Collection[int]) -> None:
        self._batch, self._most, self._ends = batch, most, ends
        self._prompts = [batch.runs.sequences[prompt] for prompt in batch.runs.prompts.tolist()]
        self._positions = most_positions(batch.network.config)
        self._has_idle_edits = list(map(bool, batch.idle_edits()))
        self._known: dict[Query, Step] = {}
        self.texts = [Ids()] * len(batch.runs)
        self.going = list(range(len(batch.runs)))

    def ask(self, queries: list[Query]) -> list[Step]:
        """The first word is read from the steps that the text has taken already."""
        new = [query for query in queries if query not in self._known]
        found = dict(zip(new, self._batch.ask(new, top=1) if new else (), strict=True))
        self._known |= {query: step for query, step in found.items() if len(query.tokens) < _STEPS_KEPT}
        return [self._known.get(query) or found[query] for query in queries]

    def advance(self) -> int:
        """By one pass. Gives the number of tokens that are no longer to be written."""
        before, queries = self._to_write(), []
        for run in self.going:
            guessed = self._guess(run)
            queries += [Query(run, self.texts[run] + guessed[:n], ()) for n in range(len(guessed) + 1)]
        ended = set()
        for (run, tokens, _), step in zip(queries, self.ask(queries), strict=True):
            if tokens == self.texts[run]:  # so every guess before this one was right
                if step.ids[0] in self._ends:
                    ended.add(run)
                else:
                    self.texts[run] += (step.ids[0],)
        self.going = [run for run in self.going if run not in ended and len(self.texts[run]) < self._most]
        return before - self._to_write()

    def _to_write(self) -> int:
        return sum(self._most - len(self.texts[run]) for run in self.going)

    def _guess(self, run: int) -> Ids:
        """Nothing for the first token, which takes no pass, or beside a donor, whose own text takes one for each.

        Nor while an edit may be idle: it must not seem to have acted because of a wrong guess.
        """
        prompt, text = self._prompts[run], self.texts[run]
        if not text or self._batch.plan.answers or self._has_idle_edits[run]:
            return ()
        room = int(min(self._most - 1, self._positions - len(prompt))) - len(text)
        return guess(prompt + text, min(room, CHEAP_ROWS // len(self.going) - 1))


def _end_tokens(checkpoint: Checkpoint) -> set[int]:
    """A chat model often names its end of turn only in generation_config.json."""
    named = [checkpoint.vocabulary.tokenizer.eos_token_id, checkpoint.config.eos_token_id]
    if path := checkpoint.weights_source.at_hand("generation_config.json"):
        named.append(read_settings(checkpoint.weights_source, path).get("eos_token_id"))
    return {id for ids in named for id in (ids if isinstance(ids, list) else [ids]) if isinstance(id, int)}
