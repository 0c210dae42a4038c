"""Runs a grid on the fast engine. Edits go in and answers come out as arrays: nothing is done for each run."""

from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from circuit_claims.engine.base import Engine
from circuit_claims.engine.edits.idle import Effects
from circuit_claims.engine.fast import FastEngine
from circuit_claims.engine.methods.loss import require_predictions, token_losses
from circuit_claims.engine.methods.spellings import Spellings
from circuit_claims.engine.methods.zeros import zero_runs
from circuit_claims.engine.plan.positions import Source
from circuit_claims.engine.plan.resolver import Resolver, Row
from circuit_claims.engine.plan.runs import EDIT, ONE, OWN, WATCH, Of, Operation, Runs, Table
from circuit_claims.engine.plan.targets import Route
from circuit_claims.engine.plan.tree import Download, Nodes, ragged
from circuit_claims.engine.readout.answers import finite
from circuit_claims.spec.edits import Donor, is_along_edges
from circuit_claims.spec.grid import Grid
from circuit_claims.spec.position import Position
from circuit_claims.spec.sites import Site

_ROUTE = np.dtype([(name, EDIT[name]) for name in Route._fields])
_ROWS_LISTED = 1 << 20
"""How many edits are in the table at a time."""


class _Launched(NamedTuple):
    """A batch whose results may still be on their way from the device."""

    results: dict[str, Download]
    effects: Effects
    flags: Download


class Sweeper:
    """Making one loads no weights, and raises whatever is wrong with the grid."""

    def __init__(self, engine: Engine, grid: Grid) -> None:
        self._grid, self._resolver = grid, Resolver(engine.dictionary)
        self._routes, self._counts = self._varied_routes()
        """The routes of everything that varies, end to end, and how many each has."""
        self._prompts = np.array([self._resolver.positions.sequence(prompt) for prompt in grid.prompts])
        self._amounts = np.array(grid.scales or grid.values)

        if grid.circuits:
            self._resolver.require_senders_only(grid.edits)
        rows: list[Row] = []
        patterns = [site for sites in grid.edited() for site in sites if site.kind == "pattern"][:1]
        for prompt, donor in zip(grid.prompts, grid.donors or [None] * len(grid.prompts), strict=True):
            fixed = self._resolver.edit_rows(0, prompt, grid.edits, beside=Of(self._routes["of"][0]))
            for position in grid.positions:
                rows += [*fixed, self._varied_row(prompt, position, donor, patterns)]
        self._rows = np.array(rows, EDIT).reshape(len(grid.prompts) * len(grid.positions), -1)
        """For each prompt and position, its edits. The last still lacks its route and its factor."""
        if grid.loss:
            edits = self._rows.copy()
            edits["run"] = np.arange(len(edits))[:, None] // len(grid.positions)
            require_predictions(self._tabulated(self._prompts, edits.ravel()), grid.prompts)
        self._spellings = Spellings(engine.reader(), grid.prompts, grid.answers)

    def _varied_routes(self) -> tuple[Table, Nodes]:
        grid, targets = self._grid, self._resolver.targets
        if lists := grid.feature_lists():  # which may be millions
            routes = np.array([targets.features(tuple(chain.from_iterable(lists)))], _ROUTE).repeat(
                len(lists)
            )
            routes["targets"] = sizes = np.array(list(map(len, lists)))
            routes["target"] += sizes.cumsum() - sizes
            return routes, np.ones_like(sizes)
        apart, patches = any(map(is_along_edges, grid.edits)), grid.patches()
        found = [targets.routes(sites, into, grid.through_mlps, apart) for sites, into in patches]
        if patches and patches[0][1]:
            targets.require_some_forward(
                *({site for patch in patches for site in patch[end]} for end in (0, 1))
            )
        found += [targets.circuit(edges, grid.complement) for edges in grid.circuits]
        return np.array(list(chain.from_iterable(found)), _ROUTE), np.array(list(map(len, found)))

    def _varied_row(self, prompt: str, position: Position, donor: Donor | None, patterns: list[Site]) -> Row:
        grid = self._grid
        span, source = self._resolver.borrowed(prompt, position, donor, grid.donor_position, patterns)
        if grid.scales == (1,) and not grid.edits:
            span, source = self._resolver.positions.from_first_difference(prompt, span, source)
        run = factor = 0
        change = Operation.SET, *(source if grid.scales else Source(ONE)), factor
        return run, len(grid.edits), *span, *Route(0, 0, Of.SITES), *change, False

    def run(self, engine: FastEngine) -> dict[str, NDArray[Any]]:
        """Each array has a row for each run, in the order of the grid."""
        total, swept = prod(self._grid.shape), dict[str, NDArray[Any]]()
        # Of a prompt's runs that only set zeros to zero, the first stands for all.
        of_zeros = self._of_zeros(engine)
        first = of_zeros.argmax(1) + np.arange(0, total, of_zeros.shape[1])
        is_needed = ~of_zeros.ravel()
        is_needed[first] = True
        numbers, start = np.flatnonzero(is_needed), 0
        for launched in _one_behind(self._batches(engine, numbers, of_zeros.ravel())):
            idle = launched.effects.idle(launched.flags.result())
            some, start = numbers[start : start + len(idle)], start + len(idle)
            found = {name: finite(each.result()).numpy() for name, each in launched.results.items()}
            for name, rows in (found | {"idle_edits": idle}).items():
                if name not in swept:
                    swept[name] = np.empty((total, *rows.shape[1:]), rows.dtype)
                swept[name][some] = rows
        for results in swept.values():
            results[of_zeros.ravel()] = results[first].repeat(of_zeros.sum(1), axis=0)
        return swept

    def _of_zeros(self, engine: FastEngine) -> NDArray[np.bool_]:
        """A row for each prompt."""
        prompts = self._prompts.repeat(len(self._grid.positions))
        places = self._tabulated(prompts, self._rows[:, -1])
        return zero_runs(engine, self._grid, places, self._routes["target"]).reshape(len(self._prompts), -1)

    def _batches(
        self, engine: FastEngine, numbers: Nodes, of_zeros: NDArray[np.bool_]
    ) -> Iterator[_Launched]:
        listed, further = (
            max(1, _ROWS_LISTED // (self._rows.shape[1] - 1 + int(self._counts.max()))),
            self._spellings.longest - 1,
        )
        with engine.working("sweeping", len(numbers)) as done:
            for some in np.split(numbers, range(listed, len(numbers), listed)):
                runs, prompts = self._runs(some, of_zeros[some])
                runs = engine.with_means(runs)
                yield from engine.in_batches(
                    runs, partial(self._launch, engine, runs, prompts), done, further
                )

    def _runs(self, numbers: Nodes, of_zeros: NDArray[np.bool_]) -> tuple[Runs, Nodes]:
        """These runs of the grid, and each one's place among its prompts."""
        prompt, site, position, amount = np.unravel_index(numbers, self._grid.shape)
        fixed = self._rows.shape[1] - 1
        run, row = ragged(fixed + self._counts[site])
        edits = self._rows.take(
            (prompt * len(self._grid.positions) + position)[run] * (fixed + 1) + row.clip(max=fixed)
        )
        edits["run"] = run
        varied = np.flatnonzero(row >= fixed)
        run = run[varied]
        routes = self._routes.take((self._counts.cumsum() - self._counts)[site[run]] + row[varied] - fixed)
        for name in Route._fields:
            edits[name][varied] = routes[name]
        edits["factor"][varied] = self._amounts[amount[run]]
        # Rounding may wake a feature that is at its threshold, so a run that stands for many is given no change.
        unchanged = varied[of_zeros[run]]
        edits["source"][unchanged], edits["source_step"][unchanged], edits["factor"][unchanged] = OWN, 0, 1
        return self._tabulated(self._prompts[prompt], edits), prompt

    def _tabulated(self, prompts: Nodes, edits: Table) -> Runs:
        frozen = np.full(len(prompts), self._grid.attention == "frozen")
        runs = self._resolver.tabulated(prompts, frozen, edits, np.empty(0, WATCH))
        return replace(runs, reads_all_logits=True) if self._grid.loss else runs

    def _launch(self, engine: FastEngine, runs: Runs, prompts: Nodes, some: slice) -> _Launched:
        batch = engine.batch(runs[some])
        score, wanted = (
            partial(self._spellings.score, batch, prompts[some]),
            self._spellings.first_tokens(prompts[some]),
        )
        if self._grid.logprobs:
            top, ids, first = batch.summary(batch.plan.ends, 2, wanted)
            results = {
                "logprobs": score(first).float(),
                "top": ids[:, 0].int(),
                "lead": top[:, 0] - top[:, 1],
            }
        else:
            results = {"logits": score(batch.logits(batch.plan.ends, wanted)).float()}
        if self._grid.loss:
            counts = batch.plan.lengths - 1
            results["loss"] = torch.from_numpy(
                np.bincount(ragged(counts)[0], token_losses(batch)) / counts
            ).float()
        downloads = {name: Download(each) for name, each in results.items()}
        return _Launched(downloads, batch.effects, Download(batch.effects.flags()))


def _one_behind(launched: Iterator[_Launched]) -> Iterator[_Launched]:
    """Each batch once the next is under way, so that a GPU has work while the host plans and collects."""
    waiting: deque[_Launched] = deque()
    for batch in launched:
        waiting.append(batch)
        if len(waiting) > 1:
            yield waiting.popleft()
    yield from waiting
