"""Setting, adding and projecting out, with any source: what edited entries are to hold."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn.functional import normalize

from circuit_claims.engine.edits.activations import Activations, Dense, Values
from circuit_claims.engine.edits.idle import differs
from circuit_claims.engine.plan.layout import Plan
from circuit_claims.engine.plan.runs import DIRECTION, ONE, OWN, Of, Operation, Readout, Table
from circuit_claims.engine.plan.tree import Nodes


class Edited(NamedTuple):
    values: Values
    flags: Bool[Tensor, "2 entry"]
    """As `Effects.note` takes them."""


def in_turns(entries: Table, one_by_one: bool = False) -> Iterator[Nodes]:
    """The places of a group's entries: all at once, or edit by edit where two have one target at one token."""
    repeats = np.all([np.diff(entries[name]) == 0 for name in ("node", "into", "index")], 0)
    if one_by_one or repeats.any():
        yield from (np.flatnonzero(entries["place"] == place) for place in np.unique(entries["place"]))
    elif len(entries):
        yield np.arange(len(entries))


class Operations:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    def apply(self, entries: Table, indices: Nodes, current: Values, seen: Activations) -> Edited:
        operations, upload = entries["operation"], seen.upload
        with np.errstate(over="ignore"):  # the infinity is reported when it reaches the logits
            factors = upload(np.array(entries["factor"][:, None], np.float32))
        clean, nodes, reads_clean = current, entries["node"], self._plan.reads_clean(entries)
        if (reads_clean & ((operations == Operation.SET) | (entries["source"] == OWN))).any():
            # For the others, the clean run may have stopped. They are compared with what is there.
            clean = seen.at(np.where(reads_clean, seen.round.original[nodes], nodes), indices)
        source = self._sources(entries, indices, clean, seen)

        def result(operation: int) -> Edited:
            if operation == Operation.PROJECT_OUT:
                unit = normalize(source.float())
                values = (current - factors * (current * unit).sum(1, keepdim=True) * unit).to(current.dtype)
                return Edited(values, differs(values, current).expand(2, -1))
            operand = (factors * source).to(current.dtype)
            if operation == Operation.ADD:
                return Edited(current + operand, operand.any(1).expand(2, -1))
            return Edited(operand, torch.stack([differs(operand, current), differs(operand, clean)]))

        first, *others = np.flatnonzero(np.bincount(operations)).tolist()
        values, flags = result(first)
        for operation in others:
            chosen, theirs = upload(operations == operation), result(operation)
            values, flags = theirs.values.where(chosen[:, None], values), theirs.flags.where(chosen, flags)
        return Edited(values, flags)

    def _sources(self, entries: Table, indices: Nodes, clean: Values, seen: Activations) -> Values:
        kinds, source = entries["source"], clean
        if (ones := kinds == ONE).any():
            source = source.masked_fill(seen.upload(ones[:, None]), 1)
        is_mean, has_donors = kinds >= 0, self._plan.runs.reads(entries, self._plan.has_donors)
        for places, read in (
            (np.flatnonzero(is_mean & has_donors), self._means),
            (np.flatnonzero(is_mean & ~has_donors), self._averaged),
            (np.flatnonzero(kinds == DIRECTION), self._along),
        ):
            if len(places):
                found = read(entries.take(places), indices[places], seen, clean.shape[1])
                is_all = len(places) == len(entries)
                source = found if is_all else source.float().index_put((seen.upload(places),), found.float())
        return source

    def _means(self, entries: Table, indices: Nodes, seen: Activations, _: int) -> Values:
        return seen.means(*self._plan.means(entries), indices)

    def _averaged(self, entries: Table, indices: Nodes, seen: Activations, _: int) -> Values:
        site, are_features = entries["site"][0], entries["of"][0] == Of.FEATURES
        averaged = self._plan.runs.averaged
        [readout] = (each for each in averaged if each.site == site and bool(each.features) == are_features)
        sources, of_entry = np.unique(entries["source"], return_inverse=True)
        rows = np.searchsorted(readout.features, entries["index"]) if are_features else indices
        means = torch.stack([averaged[readout][source] for source in sources.tolist()])
        return means[seen.upload(of_entry), seen.upload(rows)]

    def whole_means(self, sources: Sequence[int], seen: Dense) -> Float[Tensor, "source head width"]:
        """In float32."""
        # Sorted, so that the same prompts in another order leave no rounding for a steer's `norm` to magnify.
        means = seen.whole_means([sorted(self._plan.origins(source)) for source in sources], torch.float32)
        averaged = self._plan.runs.averaged.get(Readout(seen.site), {})
        if places := [place for place, source in enumerate(sources) if source in averaged]:
            means[seen.upload(np.array(places))] = torch.stack([averaged[sources[place]] for place in places])
        return means

    def _along(self, entries: Table, indices: Nodes, seen: Activations, width: int) -> Values:
        numbers, of_entry = np.unique(entries["direction"], return_inverse=True)
        return self._directions(numbers.tolist(), seen, width)[seen.upload(of_entry), seen.upload(indices)]

    def _directions(
        self, numbers: list[int], seen: Activations, width: int
    ) -> Float[Tensor, "direction head width"]:
        """All of a site's at once."""
        directions, heads = (
            [self._plan.runs.directions[n] for n in numbers],
            self._plan.anatomy.heads_at(seen.site),
        )
        given, counted = (
            np.zeros((len(numbers), heads, width), np.float32),
            np.zeros((len(numbers), heads, 1), np.float32),
        )
        differences, sides = [], list[int]()
        for row, direction in enumerate(directions):
            counted[row, direction.heads or slice(None)] = 1
            if direction.vector is None:
                differences.append(row)
                sides += direction.sources
            else:
                given[row, :, : direction.vector.shape[1]] = direction.vector
        vectors = seen.upload(given)
        if differences:
            assert isinstance(seen, Dense)
            means = self.whole_means(sides, seen)
            vectors[seen.upload(np.array(differences))] = means[::2] - means[1::2]
        norms = seen.upload(np.array([[[each.norm]] for each in directions], np.float32))  # None becomes NaN
        unit = normalize((vectors * seen.upload(counted)).flatten(1)).view_as(vectors)
        return torch.where(norms.isnan(), vectors, unit * norms)
