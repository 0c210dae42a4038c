"""Runs a grid on the fast engine. Edits go in and answers come out as arrays: nothing is done for each run."""

from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import chain
from math import prod
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from numpy.typing import NDArray
from torch import Tensor

from circuit_claims.engine.base import Engine
from circuit_claims.engine.batch import Batch
from circuit_claims.engine.fast import FastEngine
from circuit_claims.engine.reading import finite
from circuit_claims.engine.resolver import Resolver, Source
from circuit_claims.engine.runs import CONSTANT, EDIT, WATCH, Kind, Runs
from circuit_claims.engine.tree import Download, Nodes, ragged, upload
from circuit_claims.engine.values import Effects
from circuit_claims.spec.grid import Grid

_KINDS = {"features": Kind.FEATURE, "heads": Kind.HEAD, "resid": Kind.RESID, "mlp": Kind.MLP}
_ROWS_LISTED = 1 << 20
"""How many edits are in the table at a time."""


class Swept(NamedTuple):
    """A row for each run, in the order of the grid."""

    logprobs: NDArray[np.float32]
    top: NDArray[np.int32]
    lead: NDArray[np.float32]
    idle_edits: NDArray[np.bool_]


class _Launched(NamedTuple):
    """A batch whose results may still be on their way from the device."""

    logprobs: Download
    top: Download
    lead: Download
    effects: Effects
    flags: Download


class Sweeper:
    """Making one loads no weights, and raises whatever is wrong with the grid."""

    def __init__(self, engine: Engine, grid: Grid) -> None:
        self._grid, self._resolver = grid, Resolver(engine.checkpoint, engine.dictionary)
        resolver, kind, groups = self._resolver, _KINDS[grid.site_name], grid.groups()
        self._sizes = np.array(list(map(len, groups)))
        everything = resolver.targets(kind, tuple(chain.from_iterable(groups)))
        self._targets = everything.first + self._sizes.cumsum() - self._sizes
        self._prompts = np.array([resolver.sequence(prompt) for prompt in grid.prompts])
        self._amounts = np.array(grid.scales or grid.values)

        rows = []
        for prompt, donor in zip(grid.prompts, grid.donors or [None] * len(grid.prompts), strict=True):
            fixed = [r for i, edit in enumerate(grid.edits) for r in resolver.edit_rows(0, i, prompt, edit)]
            for at in grid.positions:
                read = (
                    Source(CONSTANT)
                    if grid.values
                    else resolver.source(prompt, at, donor, grid.donor_position, True)
                )
                rows += [
                    *fixed,
                    (
                        0,
                        kind,
                        *resolver.span(prompt, at),
                        0,
                        0,
                        len(grid.edits),
                        *read,
                        0,
                        grid.direct,
                        False,
                    ),
                ]
        self._rows = np.array(rows, EDIT).reshape(len(grid.prompts) * len(grid.positions), -1)
        """For each prompt and position, its edits. The last still lacks its targets and its factor."""
        self._spell(engine)

    def _spell(self, engine: Engine) -> None:
        """By prompt, answer and spelling: the tokens, padded, and their number. An only spelling is listed twice."""
        reader, grid = engine.reader(), self._grid
        spelt = [
            tokens
            for prompt, answers in zip(grid.prompts, grid.answers, strict=True)
            for answer in answers
            for tokens in (reader.question(prompt, answers).spellings[answer] * 2)[:2]
        ]
        shape, longest = (len(grid.prompts), len(grid.answers[0]), 2), max(map(len, spelt), default=1)
        self._lengths = np.array(list(map(len, spelt)), np.int64).reshape(shape)
        padded = [tokens + (0,) * (longest - len(tokens)) for tokens in spelt]
        self._tokens = np.array(padded, np.int64).reshape(*shape, longest)

    def run(self, engine: FastEngine) -> Swept:
        total, (_, answers, _) = prod(self._grid.shape), self._lengths.shape
        swept = Swept(
            np.empty((total, answers), np.float32),
            np.empty(total, np.int32),
            np.empty(total, np.float32),
            np.empty((total, len(self._grid.edits) + 1), bool),
        )
        start = 0
        for launched in _one_behind(self._batches(engine, total)):
            idle = launched.effects.idle(launched.flags.result())
            some, start = slice(start, start + len(idle)), start + len(idle)
            swept.logprobs[some] = finite(launched.logprobs.result()).numpy()
            swept.lead[some] = finite(launched.lead.result()).numpy()
            swept.top[some], swept.idle_edits[some] = launched.top.result().numpy(), idle
        return swept

    def _batches(self, engine: FastEngine, total: int) -> Iterator[_Launched]:
        listed, further = max(1, _ROWS_LISTED // self._rows.shape[1]), self._tokens.shape[-1] - 1
        with engine.working("sweeping", total) as done:
            for first in range(0, total, listed):
                runs, prompts = self._runs(np.arange(first, min(first + listed, total)))
                yield from engine.in_batches(
                    runs, partial(self._launch, engine, runs, prompts), done, further
                )

    def _runs(self, numbers: Nodes) -> tuple[Runs, Nodes]:
        """These runs of the grid, and each one's place among its prompts."""
        prompt, site, position, amount = np.unravel_index(numbers, self._grid.shape)
        edits = self._rows.take(prompt * len(self._grid.positions) + position, axis=0)
        edits["run"] = np.arange(len(numbers))[:, None]
        varied = edits[:, -1]
        varied["target"], varied["targets"] = self._targets[site], self._sizes[site]
        varied["factor"] = self._amounts[amount]
        frozen = np.full(len(numbers), self._grid.attention == "frozen")
        return self._resolver.tabulated(
            self._prompts[prompt], frozen, edits.ravel(), np.empty(0, WATCH)
        ), prompt

    def _launch(self, engine: FastEngine, runs: Runs, prompts: Nodes, some: slice) -> _Launched:
        batch, prompts = Batch(engine, engine.network, runs[some]), prompts[some]
        tokens, lengths = self._tokens[prompts], self._lengths[prompts]
        first = batch.summary(batch.plan.ends, 2, tokens[..., 0].reshape(len(prompts), -1))
        logprobs = first.wanted.reshape(lengths.shape)
        if (lengths > 1).any():
            logprobs = _whole_answers(batch, logprobs, tokens, lengths)
        lead, effects = first.top[:, 0] - first.top[:, 1], batch.effects
        return _Launched(
            Download(logprobs.amax(-1)),
            Download(first.ids[:, 0]),
            Download(lead),
            effects,
            Download(effects.flags()),
        )


def _whole_answers(
    batch: Batch, first: Float[Tensor, "run answer spelling"], tokens: Nodes, lengths: Nodes
) -> Float[Tensor, "run answer spelling"]:
    """More tokens only lower a probability, so a spelling is finished only if it leads."""
    logprobs, unfinished = finite(first.cpu()).numpy().copy(), lengths > 1
    unfinished[..., 1] &= (tokens[..., 0, :] != tokens[..., 1, :]).any(-1) | (
        lengths[..., 0] != lengths[..., 1]
    )
    logprobs[..., 1][(lengths[..., 1] > 1) & ~unfinished[..., 1]] = -np.inf  # an only spelling's copy
    while (leading := unfinished & (logprobs == logprobs.max(-1, keepdims=True))).any():
        spellings, counts = tokens[leading], lengths[leading] - 1
        nodes = np.zeros_like(spellings)
        after = batch.plan.continued[np.nonzero(leading)[0]]
        for step in range(counts.max()):
            going = counts > step
            after[going] = nodes[going, step] = batch.plan.tree.children(after[going], spellings[going, step])
        spelling, steps = ragged(counts)
        read = batch.summary(nodes[spelling, steps], 1, spellings[spelling, steps + 1, None]).wanted
        logprobs[leading] += np.bincount(spelling, finite(read.cpu()).numpy()[:, 0])
        unfinished &= ~leading
    return upload(logprobs, first.device)


def _one_behind(launched: Iterator[_Launched]) -> Iterator[_Launched]:
    """Each batch once the next is under way, so that a GPU has work while the host plans and collects."""
    waiting: deque[_Launched] = deque()
    for batch in launched:
        waiting.append(batch)
        if len(waiting) > 1:
            yield waiting.popleft()
    yield from waiting
