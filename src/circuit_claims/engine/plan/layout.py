"""Lays a batch of runs out on the tree, and says at which nodes to read and to write."""

from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from circuit_claims.engine.plan.overlaps import surviving
from circuit_claims.engine.plan.runs import OWN, Of, Runs, Table, distinct
from circuit_claims.engine.plan.tree import ROOT, Nodes, Tree, end_to_end, ragged
from circuit_claims.models.anatomy import layer_of, numbered, start_of
from circuit_claims.models.dictionary import Dictionary


class Group(NamedTuple):
    """Entries that are handled together."""

    of: Of
    site: int


Groups = dict[Group, Table]


class Plan:
    """`edited` are the prompts' entries to write. `watched` are those to read, as the runs list them."""

    def __init__(self, dictionary: Dictionary, runs: Runs) -> None:
        self.runs, self.tree, self.dictionary = runs, Tree(dictionary.device), dictionary
        self.anatomy = dictionary.checkpoint.anatomy
        self.paths: dict[int, list[int]] = {}
        """The nodes of each clean sequence."""
        self.answers: dict[int, list[int]] = {}
        """For each donor of a lasting edit: its last node, and then those of its greedy answer so far."""
        self.has_donors = np.array(list(map(bool, runs.sources)), bool)
        """By source. The others' means were taken beforehand."""
        self.lengths = runs.lengths()
        entries, self.watched = runs.entries(runs.edits), runs.entries(runs.watches)
        self._lay_out_clean()
        self.clean_nodes = len(self.tree)
        """How many nodes come before the first edited one."""
        self._lay_out_edited(entries)
        self.ends = self.nodes(np.arange(len(runs)), self.lengths - 1)
        """Each prompt's last node."""
        for table in (entries, self.watched):
            table["node"] = self.nodes(table["run"], table["position"])
        self.edited = self._grouped(self._arriving(entries))

        self._lasting = runs.edits[runs.edits["lasting"]]
        self.lasts = np.bincount(self._lasting["run"], minlength=len(runs)) > 0
        self.lasting = self._grouped(entries[entries["lasting"]]) if len(self._lasting) else {}
        """Their sites are kept in every round, so that any round's nodes can be read later."""
        for source in np.unique(self._lasting["source"]).tolist():
            for origin in runs.sources[source] if source >= 0 else ():
                self.answers[origin.sequence] = self.paths[origin.sequence][-1:]
        # What changes after the last layer's attention leaves the later tokens as they are.
        unseen = (np.array(self.tree.start)[self.ends] == self.anatomy.depth) & ~self.lasts
        self.continued = np.where(unseen, np.array(self.tree.original)[self.ends], self.ends)
        """The node that each run's answer follows."""

    def spare_clean_nodes(self) -> None:
        """Lets those stop that only edits read.

        Frozen attention reads a token's original in every layer, and Gemma-4 gives every layer an input for each token.
        """
        groups = [*self.edited.items(), *self.lasting.items()]
        read = [site for (_, site), entries in groups if self.reads_clean(entries).any()]
        stop = 1 + max([max(self.tree.start), *map(start_of, read)])
        if groups and stop < self.anatomy.depth and self.anatomy.is_a_sum and not any(self.tree.frozen):
            self.tree.spare_all_but(self._to_be_continued(), stop)

    def reads_clean(self, entries: Table) -> NDArray[np.bool_]:
        """Whether each needs a clean run at its site. Zeroing a site does not, nor does writing a given vector."""
        scales_its_own = (entries["source"] == OWN) & (entries["factor"] != 0)
        reads: NDArray[np.bool_] = (
            (entries["of"] != Of.SITES) | scales_its_own | self.runs.reads(entries, self.has_donors)
        )
        return reads

    def first_layer_read(self) -> int:
        """The first in which edits or watches need more of a clean node than its keys and values."""
        watched = self.watched[distinct(self.watched["of"], self.watched["site"])[0]]
        groups = [*self.edited, *self.lasting, *watched[["of", "site"]].tolist()]
        sites = [self.dictionary.input_of(site) if of == Of.FEATURES else site for of, site in groups]
        # An edited node takes its stream from its original, in the layer before its start.
        edited = np.array(self.tree.start)[np.array(self.tree.original) != np.arange(len(self.tree))]
        return min([int(edited.min(initial=self.anatomy.depth)) - 1, *map(layer_of, sites)])

    def clean_read(self) -> NDArray[np.bool_]:
        """For each node, whether more of it may be needed than its keys and values."""
        if self.runs.reads_all_logits:
            return np.ones(len(self.tree), bool)
        donors = [node for source, _ in self.runs.sources_used() for node in self.origins(source)]
        originals = np.array(self.tree.original)[self.clean_nodes :]
        read = np.concatenate([self.ends, self.watched["node"], originals, np.array(donors, np.int64)])
        # Further positions read a donor's later tokens, and an answer may run on into a longer prompt's.
        return self.tree.relatives(read)[1]

    def _to_be_continued(self) -> Nodes:
        return np.array([*self.continued.tolist(), *(nodes[0] for nodes in self.answers.values())])

    def read_after(self, layer: int, predicts: bool) -> NDArray[np.bool_] | None:
        """For each node, whether anything reads what this layer's MLP writes, if that layer is the last to run.

        Only watches do, unless the batch `predicts`. None if all may be read, or if a hook inside that MLP needs every row.
        """
        first, last, watched = numbered("mlp_in", layer), numbered("mlp_post", layer), self.watched
        sites = [site for _, site in (*self.edited, *self.lasting)]
        inner = watched["site"][(watched["of"] == Of.FEATURES) | (watched["site"] <= last)]
        if self.runs.reads_all_logits or max([*sites, inner.max(initial=0)]) > first:
            return None
        if layer < 0 or not self.anatomy.is_a_sum or "mlp_in" in self.anatomy.layers[layer].lacks:
            return None
        # A node that has not started reads as its original. An answer may run on into a longer prompt's nodes.
        original, ends = np.array(self.tree.original), np.append(self.ends, self._to_be_continued())
        is_read = self.tree.relatives(np.append(ends, original[ends]))[1] & predicts
        later = watched["node"][watched["site"] > last]
        is_read[later] = is_read[original[later]] = True
        return is_read

    def _lay_out_clean(self) -> None:
        runs = self.runs
        prompts, of_run = np.unique(runs.prompts, return_inverse=True)
        donors = (origin.sequence for source, _ in runs.sources_used() for origin in runs.sources[source])
        for sequence in dict.fromkeys(chain(prompts.tolist(), donors)):
            self.paths[sequence] = self.tree.path(runs.sequences[sequence])
        self._clean, offsets = end_to_end([self.paths[prompt] for prompt in prompts.tolist()])
        self._clean_offsets = offsets[of_run]

    def _lay_out_edited(self, entries: Table) -> None:
        """A run is clean up to its first edited token. From there on it has nodes of its own."""
        self._first, depth = self.runs.first_edited(), self.anatomy.depth
        counts = self.lengths - self._first
        run, further = ragged(counts)
        offsets = counts.cumsum() - counts
        self._own_offsets = len(self.tree) + offsets

        changed = entries["site"].astype(np.int64)
        if (along_edges := entries["of"] == Of.EDGES).any():
            changed[along_edges] = self.runs.receiver_at(0, entries["into"][along_edges])
        starts = np.full(len(run), depth)
        np.minimum.at(
            starts, (offsets - self._first)[entries["run"]] + entries["position"], start_of(changed)
        )
        # Attention brings earlier tokens' edits. Each run is moved below the last, so that none inherits from it.
        apart = run * (depth + 1)
        starts = np.minimum.accumulate(starts - apart) + apart
        if not self.anatomy.is_a_sum:  # a token could not be rebuilt from its original's parts
            starts[:] = 0

        position = self._first[run] + further
        parents = np.where(position > 0, self.nodes(run, position - 1), ROOT)
        originals = self._clean[self._clean_offsets[run] + position]
        self.tree.edited_all(originals, parents, starts, self.runs.frozen[run])

    def nodes(self, runs: Nodes, positions: Nodes) -> Nodes:
        further = positions - self._first[runs]
        nodes: Nodes = np.where(
            further < 0, self._clean[self._clean_offsets[runs] + positions], self._own_offsets[runs] + further
        )
        return nodes

    def _arriving(self, entries: Table) -> Table:
        """Without those along edges that reach nothing: backwards in a sweep, or into logits that are not read."""
        if not len(places := np.flatnonzero(entries["of"] == Of.EDGES)):
            return entries
        sent = entries[places]
        senders, of_entry = np.unique(sent["site"], return_inverse=True)
        arrivals = np.array([self.anatomy.arrival(sender) for sender in senders.tolist()])[of_entry]
        lost = arrivals > self.runs.receiver_at(-1, sent["into"])
        if not self.runs.reads_all_logits:
            is_direct = self.runs.receiver_at(0, sent["into"]) == self.anatomy.logits
            lost |= is_direct & (sent["step"] == 0) & (sent["node"] != self.ends[sent["run"]])
        return np.delete(entries, places[lost])

    def _grouped(self, entries: Table) -> Groups:
        entries = surviving(entries, self.dictionary)
        ends = np.flatnonzero(np.diff(entries["of"]) | np.diff(entries["site"])) + 1
        parts = np.split(entries, ends) if len(entries) else []
        return {Group(Of(part["of"][0]), int(part["site"][0])): part for part in parts}

    def edited_later(self, nodes: Nodes, runs: Nodes) -> Groups:
        """The entries that lasting edits write at these tokens of these runs' answers."""
        first, stop = (self._lasting["run"].searchsorted(runs, side=side) for side in ("left", "right"))
        token, place = ragged(stop - first)
        rows = self._lasting[first[token] + place]
        rows["positions"] = 1
        entries = self.runs.entries(rows)
        entries["node"] = nodes[token].repeat(rows["targets"])
        entries["step"] = np.array(self.tree.position)[entries["node"]] - self.lengths[entries["run"]] + 1
        return self._grouped(entries)

    def origins(self, source: int, step: int = 0) -> list[int]:
        """The nodes of which a source is the mean: in its donors, or at a step of their answers."""
        if step:
            return [self.answers[sequence][step] for sequence, _ in self.runs.sources[source]]
        return [self.paths[sequence][position] for sequence, position in self.runs.sources[source]]

    def means(self, entries: Table) -> tuple[list[list[int]], Nodes]:
        """The nodes of each distinct mean that these entries read, and which of them each reads."""
        steps = int(entries["step"].max()) + 1
        distinct, of_entry = np.unique(
            entries["source"].astype(np.int64) * steps + entries["step"], return_inverse=True
        )
        return [self.origins(*divmod(each, steps)) for each in distinct.tolist()], of_entry
