"""Gathers what a batch's watches report into one tensor, without waiting for the device."""

import numpy as np
import torch
from torch import Tensor

from circuit_claims.engine.edits.activations import Activations, Values
from circuit_claims.engine.plan.layout import Group, Plan
from circuit_claims.engine.plan.runs import NOWHERE, Of, distinct
from circuit_claims.engine.plan.tree import Nodes, ragged


class Watches:
    def __init__(self, plan: Plan) -> None:
        self._entries = entries = plan.watched
        widths = entries["width"].astype(np.int64)
        self._offsets = widths.cumsum() - widths
        self.numbers: Tensor = torch.zeros(int(widths.sum()), device=plan.tree.device)
        """Those of each entry in turn."""
        first, of_entry = distinct(entries["of"], entries["site"])
        places = np.split(of_entry.argsort(kind="stable"), np.bincount(of_entry).cumsum())
        self.groups: dict[Group, Nodes] = {
            Group(Of(entries["of"][row]), int(entries["site"][row])): some
            for row, some in zip(first, places, strict=False)
        }

    def nodes_and_indices(self, group: Group) -> tuple[Nodes, Nodes]:
        return self._entries["node"][self.groups[group]], self._entries["index"][self.groups[group]]

    def note(self, group: Group, seen: Activations, values: Values) -> None:
        """`values` are those of the group's entries. Of a pattern, a part may be summed, and padding is left out."""
        entries, offsets = self._entries[self.groups[group]], self._offsets[self.groups[group]]
        if (summed := entries["to"] != NOWHERE).any():
            positions = np.arange(values.shape[1])
            wanted = (positions >= entries["to"][:, None]) & (positions < entries["to_stop"][:, None])
            sums = (values * seen.upload(wanted)).sum(1, keepdim=True)
            values = sums.where(seen.upload(summed[:, None]), values)
        if (entries["width"] == values.shape[1]).all():
            stretches = self.numbers.unfold(0, values.shape[1], 1)  # a view of one from each offset on
            stretches.index_copy_(0, seen.upload(offsets), values.float())
        else:
            entry, column = ragged(entries["width"])
            kept = values[seen.upload(entry), seen.upload(column)]
            self.numbers[seen.upload(offsets[entry] + column)] = kept.float()
