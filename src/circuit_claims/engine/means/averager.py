"""Runs donors a batch at a time, and adds up their activations."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from circuit_claims.engine.edits.activations import Dense
from circuit_claims.engine.edits.features import encoded
from circuit_claims.engine.forward.attention import TreeAttention
from circuit_claims.engine.forward.forward import forward
from circuit_claims.engine.forward.hooks import Rows, depth_to
from circuit_claims.engine.forward.network import Network
from circuit_claims.engine.plan.layout import Plan
from circuit_claims.engine.plan.round import Round
from circuit_claims.engine.plan.runs import Readout, Runs
from circuit_claims.models.dictionary import Dictionary
from circuit_claims.models.tokens import Ids

Sample = tuple[tuple[Ids, int], ...]
"""What one mean is taken over: donors, each with a position. They are sorted, so their order plays no part."""
Averages = dict[Readout, Float[Tensor, "sample index width"]]


class Wanted(NamedTuple):
    samples: Sequence[Sample]
    readouts: Sequence[Readout]


class Averager:
    def __init__(self, network: Network, dictionary: Dictionary, wanted: Wanted) -> None:
        self._network, self._dictionary, self._samples = network, dictionary, wanted.samples
        self._uses: dict[Ids, list[tuple[int, int]]] = defaultdict(list)
        """By donor: each sample that it is in, and at which position."""
        for number, sample in enumerate(wanted.samples):
            for donor, position in sample:
                self._uses[donor].append((number, position))
        count = len(self._uses)
        self.donors = Runs(sorted(self._uses), np.arange(count), np.zeros(count, bool))
        self._readouts: dict[int, list[Readout]] = defaultdict(list)
        """By the site that they are read at."""
        for readout in wanted.readouts:
            site = dictionary.input_of(readout.site) if readout.features else readout.site
            self._readouts[site].append(readout)

    def part(self, some: slice) -> Averages:
        """What these donors add to each mean."""
        plan, nodes = Plan(self._dictionary, self.donors[some]), [list[int]() for _ in self._samples]
        for donor, path in plan.paths.items():
            for number, position in self._uses[self.donors.sequences[donor]]:
                nodes[number].append(path[position])
        this_round, parts = Round(plan.tree), Averages()
        shares = [len(its) / len(sample) for its, sample in zip(nodes, self._samples, strict=True)]
        weights = this_round.upload(np.array(shares, np.float32))[:, None, None]

        def add(site: int, rows: Rows) -> None:
            for readout in self._readouts[site]:
                if readout.features:
                    table = encoded(self._dictionary, *readout, rows, this_round.positions)
                else:
                    table = rows.unflatten(1, (plan.anatomy.heads_at(site), -1))
                parts[readout] = weights * Dense(this_round, site, table).whole_means(nodes, torch.float32)

        hooks = {site: partial(add, site) for site in self._readouts}
        forward(self._network, TreeAttention(this_round), hooks, depth_to(hooks))
        return parts

    @staticmethod
    def total(parts: Iterable[Averages]) -> Averages:
        means = Averages()
        for part in parts:
            means = {readout: means.get(readout, 0) + its for readout, its in part.items()}
        return means
