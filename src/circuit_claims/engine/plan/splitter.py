"""Cuts runs into batches of about so many tokens. Tokens that runs share count once."""

from bisect import bisect
from itertools import compress, count
from math import isqrt
from operator import ne

import numpy as np
import torch

from circuit_claims.engine.plan.runs import Of, Runs
from circuit_claims.models.tokens import Ids

_CRAMPED = 256
"""Only running out of memory leaves a batch fewer tokens than this."""
_ENTRIES_A_TOKEN, _PATHS_A_TOKEN, _NUMBERS_A_TOKEN = 1024, 32, 8192
"""What takes about as much memory as a token: entries; changes on their way to a receiver; watched numbers."""
_CPU_ACTIVATIONS, _GPU_ACTIVATIONS = 1 << 24, 1 << 29
"""Every feature that a batch edits is read at each of its tokens. There may be this many such readings."""


class _Shared:
    """Counts the tokens of sequences, as a tree would have them."""

    def __init__(self) -> None:
        self._sorted: list[Ids] = []
        self.tokens = self.longest = 0

    def add(self, sequence: Ids) -> None:
        place = bisect(self._sorted, sequence)
        neighbours = self._sorted[max(0, place - 1) : place + 1]  # no other shares a longer beginning
        self.tokens += len(sequence) - max((_in_common(sequence, other) for other in neighbours), default=0)
        self.longest = max(self.longest, len(sequence))
        self._sorted.insert(place, sequence)


def _in_common(one: Ids, other: Ids) -> int:
    return next(compress(count(), map(ne, one, other, strict=False)), min(len(one), len(other)))


class Splitter:
    def __init__(self, runs: Runs, further: int, device: torch.device) -> None:
        """Each run goes on for `further` tokens after its prompt."""
        self._runs, lengths = runs, runs.lengths()
        self._most_activations = _CPU_ACTIVATIONS if device.type == "cpu" else _GPU_ACTIVATIONS
        own = lengths - runs.first_edited() + further
        edits, watches = runs.edits, runs.watches
        edited = edits["targets"] / _ENTRIES_A_TOKEN + (edits["of"] == Of.EDGES) / _PATHS_A_TOKEN
        watched = watches["targets"] * np.maximum(watches["width"] / _NUMBERS_A_TOKEN, 1 / _ENTRIES_A_TOKEN)
        for rows, tokens in ((edits, edited), (watches, watched)):
            own += np.bincount(rows["run"], rows["positions"] * tokens, len(runs)).astype(np.int64)
        self._own_before = np.append(0, own.cumsum())
        """The tokens that the runs before each one share with no other."""

    def fill(self, start: int, budget: int) -> tuple[int, int]:
        """Where the batch that begins at `start` ends, and its size. It has at least one run."""
        own = self._own_before[start:] - self._own_before[start]
        shared, seen = _Shared(), set[int]()
        # The runs before `fits` need no further clean tokens, and have room.
        fits, clean, needed = min(len(own) - 1, budget + 1), 0, 0
        candidates = self._runs[start : start + fits]
        budget = min(budget, self._most_tokens(candidates))
        for run, sequences in self._first_uses(candidates):
            if run >= fits:
                break
            for sequence in sequences - seen:
                shared.add(self._runs.sequences[sequence])
            seen |= sequences
            needed = needed if run else shared.tokens
            # The first run's prompt and donors may fill the budget alone: as many tokens again then share them.
            room = (
                max(budget + shared.longest, 2 * needed) if budget >= _CRAMPED else budget
            ) - shared.tokens
            fits = min(fits, max(1, run, int(own.searchsorted(room, side="right")) - 1))
            clean = shared.tokens if run < fits else clean
        return start + fits, clean + int(own[fits])

    def _most_tokens(self, runs: Runs) -> int:
        """Fewer runs also edit fewer features, so there is no need to go under the square root."""
        first_rows = np.unique(runs.edits["target"], return_index=True)[1]
        features = int(runs.edits["targets"][first_rows][runs.edits["of"][first_rows] == Of.FEATURES].sum())
        return max(isqrt(self._most_activations), self._most_activations // max(1, features))

    def _first_uses(self, runs: Runs) -> list[tuple[int, set[int]]]:
        """The runs that are the first to need a prompt or a source, in order, each with those sequences."""
        prompts, first_runs = np.unique(runs.prompts, return_index=True)
        uses = [(run, {prompt}) for run, prompt in zip(first_runs.tolist(), prompts.tolist(), strict=True)]
        uses += [
            (run, {each.sequence for each in runs.sources[source]}) for source, run in runs.sources_used()
        ]
        return sorted(uses, key=lambda use: use[0])
