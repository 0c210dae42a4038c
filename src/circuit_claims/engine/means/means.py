"""Chooses which means to take beforehand, and keeps them for later calls.

A few donors run beside the prompts, in every batch that needs them. Many would be most of each batch's work.
"""

from collections.abc import Callable, Collection, Iterable
from dataclasses import replace

import numpy as np

from circuit_claims.engine.means.averager import Averages, Sample, Wanted
from circuit_claims.engine.plan.runs import Of, Readout, Runs, Table, distinct
from circuit_claims.models.anatomy import Anatomy, kind_of, layer_of
from circuit_claims.spec.sites import KINDS, Site

_MANY_TOKENS = 512
"""In a set of donors."""
_MOST_NUMBERS = 1 << 26
"""That are kept, and that one call may want."""
_NUMBERS_A_DONOR = 16
"""What takes as much room as remembering that a donor is in a sample."""


class Means:
    def __init__(self, anatomy: Anatomy) -> None:
        self._anatomy = anatomy
        self._kept: dict[tuple[Sample, ...], Averages] = {}
        """By all the samples that ran together, so that not even rounding depends on what was asked before."""
        self._numbers = 0

    def supply(self, runs: Runs, sites: Collection[int], average: Callable[[Wanted], Averages]) -> Runs:
        """The same runs, with no large set of donors left to run beside them, if that can be done."""
        if not (large := _large_sources(runs)):
            return runs
        sources, samples = list(runs.sources), dict[int, Sample]()
        for source in large:
            sample = tuple(sorted((runs.sequences[donor], at) for donor, at in runs.sources[source]))
            # Where all begin alike, one stays: a prompt that does too must get its own value, to the last digit.
            if _begin_alike(sample):
                sources[source] = sources[source][:1]
            else:
                sources[source], samples[source] = (), sample
        is_large = np.isin(np.arange(len(sources)), large)
        readouts = _readouts(runs, runs.edits[runs.reads(runs.edits, is_large)], sites)
        wanted = Wanted(list(dict.fromkeys(samples.values())), readouts)
        if self._size(wanted) > _MOST_NUMBERS:
            return runs
        means = self._taken(wanted, average) if samples else {}
        row = {sample: number for number, sample in enumerate(wanted.samples)}
        averaged = {
            readout: {source: means[readout][row[sample]] for source, sample in samples.items()}
            for readout in readouts
        }
        return replace(runs, sources=sources, averaged=averaged)

    def _taken(self, wanted: Wanted, average: Callable[[Wanted], Averages]) -> Averages:
        """These, and perhaps others of the same samples."""
        known = self._kept.get(samples := tuple(wanted.samples), {})
        if known.keys() >= set(wanted.readouts):
            return known
        # Whoever comes back for another site is probably going through the layers.
        if known and self._size(wider := self._in_every_layer(wanted)) <= _MOST_NUMBERS:
            wanted = wider
        if self._numbers + self._size(wanted) > _MOST_NUMBERS:
            self._kept, self._numbers, known = {}, 0, {}
        self._numbers += self._size(wanted)
        self._kept[samples] = known | average(wanted)
        return self._kept[samples]

    def _in_every_layer(self, wanted: Wanted) -> Wanted:
        kinds = {kind_of(site) for site, features in wanted.readouts if not features}
        alike = (
            Readout(self._anatomy.number(Site(kind, number)))
            for number, layer in enumerate(self._anatomy.layers)
            for kind in kinds - layer.lacks.keys()
            if KINDS[kind].has_layer
        )
        return wanted._replace(readouts=sorted({*wanted.readouts, *alike}))

    def _size(self, wanted: Wanted) -> int:
        """In numbers."""
        anatomy = self._anatomy
        width = sum(
            len(features) or anatomy.heads_at(site) * anatomy.width(kind_of(site), layer_of(site))
            for site, features in wanted.readouts
        )
        return sum(width + _NUMBERS_A_DONOR * len(sample) for sample in wanted.samples)


def _begin_alike(sample: Sample) -> bool:
    first, position = sample[0]
    return all(at == position and donor[: at + 1] == first[: at + 1] for donor, at in sample)


def _large_sources(runs: Runs) -> list[int]:
    """A lasting edit follows its donors' own answers, and a pattern is no vector, so those keep their donors."""

    def donors(source: int) -> tuple[int, ...]:
        return tuple(origin.sequence for origin in runs.sources[source])

    large = [
        source
        for source, origins in enumerate(runs.sources)
        if len(origins) > 1 and sum(len(runs.sequences[donor]) for donor, _ in origins) >= _MANY_TOKENS
    ]
    if not large:
        return []
    edits = runs.edits[runs.edits["source"] >= 0]
    edits = edits[distinct(*(edits[name] for name in ("source", "target", "targets", "lasting")))[0]]
    entries = _targets(runs, edits)
    patterns = [site for site in np.unique(entries["site"]).tolist() if kind_of(site) == "pattern"]
    staying = entries["source"][entries["lasting"] | np.isin(entries["site"], patterns)]
    stay = set(map(donors, np.unique(staying).tolist()))
    return [source for source in large if donors(source) not in stay]


def _targets(runs: Runs, edits: Table) -> Table:
    """An entry for each target of these edits, at its first position alone."""
    once = edits.copy()
    once["positions"] = 1
    return runs.entries(once)


def _readouts(runs: Runs, edits: Table, sites: Iterable[int]) -> list[Readout]:
    entries = _targets(runs, edits[distinct(edits["target"], edits["targets"], edits["of"])[0]])
    features, whole = entries[entries["of"] == Of.FEATURES], entries[entries["of"] != Of.FEATURES]
    return [Readout(site) for site in sorted({*sites, *whole["site"].tolist()})] + [
        Readout(site, tuple(np.unique(features["index"][features["site"] == site]).tolist()))
        for site in np.unique(features["site"]).tolist()
    ]
