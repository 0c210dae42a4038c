"""The hook of every site: what happens there, and in what order."""

from collections import defaultdict
from collections.abc import Callable, Collection
from functools import partial
from typing import NamedTuple

import numpy as np

from circuit_claims.engine.edits.activations import Activations, Dense
from circuit_claims.engine.edits.edges import Edges
from circuit_claims.engine.edits.features import Features, Write
from circuit_claims.engine.edits.idle import Effects
from circuit_claims.engine.edits.operations import Operations, in_turns
from circuit_claims.engine.edits.patterns import Patterns
from circuit_claims.engine.edits.watches import Watches
from circuit_claims.engine.forward.attention import TreeAttention
from circuit_claims.engine.forward.hooks import Hook, Rows
from circuit_claims.engine.forward.network import Network
from circuit_claims.engine.plan.layout import Group, Groups, Plan
from circuit_claims.engine.plan.runs import NO_ENTRIES, Of
from circuit_claims.models.anatomy import kind_of, numbered


class Observer(NamedTuple):
    sites: Collection[int]
    kept: Collection[int]
    """Those at which it looks up clean nodes too."""
    see: Callable[[Rows, Dense], None]
    """Is given a site's rows as they arrive, and the site once it is edited."""


class Sites:
    """For all the rounds of one batch."""

    def __init__(self, network: Network, plan: Plan, kept: Groups) -> None:
        """What the `kept` edits read is kept from round to round."""
        self.network, self.plan, self.effects = network, plan, Effects(plan.runs)
        self.features, self.watches = Features(network, plan, self.effects), Watches(plan)
        self.kept_features = {site for of, site in kept if of == Of.FEATURES}
        self.kept = {site for of, site in kept if of != Of.FEATURES}
        if any(entries["through_mlps"].any() for entries in kept.values()):
            self.kept.update(numbered("mlp_in", layer) for layer in range(plan.anatomy.depth))


class RoundOfSites:
    def __init__(
        self, sites: Sites, attention: TreeAttention, edited: Groups, observer: Observer | None
    ) -> None:
        self._sites, self._attention, self._edited, self._observer = sites, attention, edited, observer
        self._round, self._plan = attention.round, sites.plan
        self._watched = sites.watches.groups if not self._round.first else {}
        sent = {site: entries for (of, site), entries in edited.items() if of == Of.EDGES}
        self._edges = Edges(sites.network, sites.plan, sites.effects, self._round, sent) if sent else None

        dictionary, number = self._plan.dictionary, self._plan.anatomy.number
        outputs = {site for of, site in (*edited, *self._watched) if of == Of.FEATURES} | sites.kept_features
        self._encoded = {dictionary.input_of(site): site for site in outputs}
        """For each site that features read, the one that they write."""
        self._written = {
            layer: number(dictionary.output_site(layer))
            for of, site in edited
            if of == Of.FEATURES
            for layer in dictionary.layers_written(dictionary.layer_writing(site))
        }
        self._writes: dict[int, list[Write]] = defaultdict(list)

    def hooks(self) -> dict[int, Hook]:
        sites = {site for of, site in (*self._edited, *self._watched) if of == Of.SITES}
        sites.update(self._sites.kept, self._encoded, self._written.values())
        sites.update(self._edges.sites if self._edges else (), self._observer.sites if self._observer else ())
        return {
            site: partial(self._at_a_pattern if kind_of(site) == "pattern" else self._at, site)
            for site in sites
        }

    def _at(self, site: int, arriving: Rows) -> Rows | None:
        is_observed = self._observer and site in self._observer.sites
        arriving = (
            arriving.view_as(arriving) if is_observed else arriving
        )  # so that its gradient is this site's alone
        table = arriving.unflatten(1, (self._plan.anatomy.heads_at(site), -1))
        table = self._plan.tree.keep(site, table) if site in self._sites.kept else table
        seen, earlier = Dense(self._round, site, table), len(table) - len(arriving)
        if self._edges:
            self._edges.receive(seen)
        self._edit(seen)
        if site in self._encoded:
            self._encode(seen, seen.table[earlier:].flatten(1))
            self._write(seen, self._writes.pop(site, []))  # an SAE's, which writes where it reads
        if self._edges:
            self._edges.send(seen)
        self._watch(seen)
        if self._observer and is_observed:
            self._observer.see(arriving, seen)
        return seen.table[earlier:].flatten(1) if is_observed or seen.table is not table else None

    def _at_a_pattern(self, site: int, z: Rows) -> Rows | None:
        attended = self._attention.latest
        if site in self._sites.kept:
            attended = attended._replace(queries=self._plan.tree.keep(site, attended.queries))
        seen = Patterns(self._round, site, attended, z.unflatten(1, (self._plan.anatomy.heads_at(site), -1)))
        self._edit(seen)
        self._watch(seen)
        return seen.z.flatten(1)

    def _edit(self, seen: Activations) -> None:
        """The site's own edits, and those of features that write here, in the order given."""
        entries, writes = (
            self._edited.get(Group(Of.SITES, seen.site), NO_ENTRIES),
            self._writes.pop(seen.site, []),
        )
        operations, made = Operations(self._plan), 0
        for places in in_turns(entries, one_by_one=bool(writes)) if len(entries) else ():
            some = entries.take(places)
            self._write(seen, writes, range(made, made := int(some["place"][0])))
            values, flags = operations.apply(some, some["index"], seen.at(some["node"], some["index"]), seen)
            seen.put(some["node"], some["index"], values)
            self._sites.effects.note(some, flags)
        self._write(seen, writes, range(made, np.iinfo(np.int32).max) if made else None)

    def _write(self, seen: Activations, writes: list[Write], places: range | None = None) -> None:
        """Of the edits at these places in their runs, or of all."""
        for write in writes:
            assert isinstance(seen, Dense)
            given = write.entries["place"]
            chosen = None if places is None else (given >= places.start) & (given < places.stop)
            if chosen is None or chosen.any():
                write.add_to(seen, self._plan.dictionary.layer_writing(seen.site), chosen)

    def _encode(self, seen: Dense, inputs: Rows) -> None:
        features, output = self._sites.features, self._encoded[seen.site]
        found = features.encode(
            self._round, output, seen.site, inputs, keep=output in self._sites.kept_features
        )
        if (group := Group(Of.FEATURES, output)) in self._watched:
            nodes, indices = self._sites.watches.nodes_and_indices(group)
            self._sites.watches.note(
                group, found, found.at(nodes, features.ids[output].searchsorted(indices))
            )
        if group in self._edited:
            write = features.edit(output, self._edited[group], found, inputs)
            for layer in self._plan.dictionary.layers_written(write.layer):
                self._writes[self._written[layer]].append(write)

    def _watch(self, seen: Activations) -> None:
        if (group := Group(Of.SITES, seen.site)) in self._watched:
            values = seen.at(*self._sites.watches.nodes_and_indices(group))
            is_final = seen.site == self._plan.anatomy.logits
            self._sites.watches.note(group, seen, self._sites.network.logits(values) if is_final else values)
