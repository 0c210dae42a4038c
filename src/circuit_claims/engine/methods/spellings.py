"""Scores whole answers for a batch of runs, as arrays. An answer counts in the likelier of its spellings."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float
from numpy.typing import NDArray
from torch import Tensor

from circuit_claims.engine.batch import Batch
from circuit_claims.engine.plan.tree import Nodes, ragged, upload
from circuit_claims.engine.readout.answers import Reader, finite

_MOST_SPELLINGS = 2
"""Without and with a leading space."""


class Spellings:
    def __init__(self, reader: Reader, prompts: Sequence[str], answers: Sequence[tuple[str, ...]]) -> None:
        spelt = {
            (row, column, way): tokens
            for row, (prompt, asked) in enumerate(zip(prompts, answers, strict=True))
            for column, answer in enumerate(asked)
            for way, tokens in enumerate(reader.candidates(prompt, asked).spellings[answer])
        }
        self.longest = max(map(len, spelt.values()), default=1)
        self._lengths = np.zeros((len(prompts), len(answers[0]), _MOST_SPELLINGS), np.int64)
        """By prompt, answer and spelling. Zero where there is no such spelling."""
        self._tokens = np.zeros((*self._lengths.shape, self.longest), np.int64)
        for place, tokens in spelt.items():
            self._lengths[place], self._tokens[place][: len(tokens)] = len(tokens), tokens

    def first_tokens(self, prompts: Nodes) -> Nodes:
        """Of every answer's spellings, for runs with these prompts."""
        return self._tokens[prompts][..., 0].reshape(len(prompts), -1)

    def score(
        self, batch: Batch, prompts: Nodes, first: Float[Tensor, "run token"]
    ) -> Float[Tensor, "run answer"]:
        """Each answer's `first` token's log-probability or logit, plus the log-probability of the rest."""
        tokens, lengths, device = self._tokens[prompts], self._lengths[prompts], batch.plan.tree.device
        if not (unfinished := lengths > 1).any():  # then nothing waits for the device
            known = first.reshape(lengths.shape).masked_fill(upload(lengths == 0, device), -np.inf)
            return known.amax(-1)
        logprobs = np.where(lengths > 0, finite(first.cpu()).numpy().reshape(lengths.shape), -np.inf)
        # More tokens only lower a probability, so a spelling is finished only if it leads.
        while (leading := unfinished & (logprobs == logprobs.max(-1, keepdims=True))).any():
            logprobs[leading] += _after_the_first(
                batch, np.nonzero(leading)[0], tokens[leading], lengths[leading]
            )
            unfinished &= ~leading
        return upload(logprobs.max(-1), device)


def _after_the_first(batch: Batch, runs: Nodes, tokens: Nodes, lengths: Nodes) -> NDArray[np.floating]:
    """For a spelling in each of these runs, the log-probability of the rest given its first token."""
    nodes, latest = np.zeros_like(tokens), batch.plan.continued[runs]
    for step in range(lengths.max() - 1):
        going = lengths - 1 > step
        latest[going] = nodes[going, step] = batch.plan.tree.children(latest[going], tokens[going, step])
    spelling, steps = ragged(lengths - 1)
    read = batch.summary(nodes[spelling, steps], 1, tokens[spelling, steps + 1, None]).wanted
    return np.bincount(spelling, finite(read.cpu()).numpy()[:, 0]).astype(np.float32)
