"""Keeps the rows of a dictionary that batches have used, so that the next batch does not read them again."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

Read = Callable[[int, str, Sequence[int] | None], Tensor]
"""From a layer, a tensor's name and some rows of it (or None, for all) to those rows, on the device."""


@dataclass
class _Table:
    rows: Tensor
    slots: dict[int, int] | None
    """Where in `rows` each feature is. None if the tensor is there whole."""


class RowCache:
    """Holds at most `budget` bytes. The tensor that has gone unused for longest is dropped first."""

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self._tables: dict[tuple[int, str], _Table] = {}

    @property
    def nbytes(self) -> int:
        return sum(table.rows.nbytes for table in self._tables.values())

    @torch.inference_mode(False)  # what is kept may be wanted for a gradient later
    def get(self, read: Read, layer: int, name: str, features: Sequence[int] | None = None) -> Tensor:
        """These features' rows, or with None the whole tensor. `read` is asked only for what is missing."""
        table = self._tables.pop((layer, name), None)
        if table is None or (features is None and table.slots is not None):
            table = _Table(read(layer, name, features), _slots(features))
        elif features and table.slots is not None and (missing := sorted(set(features) - table.slots.keys())):
            table.slots |= {feature: len(table.rows) + i for i, feature in enumerate(missing)}
            table.rows = torch.cat([table.rows, read(layer, name, missing)])
        if table.rows.nbytes <= self.budget:
            self._tables[layer, name] = table
            while self.nbytes > self.budget:
                del self._tables[next(iter(self._tables))]
        if features is None:
            return table.rows
        wanted = features if table.slots is None else [table.slots[feature] for feature in features]
        return table.rows[indices(wanted, table.rows.device)]


def _slots(features: Sequence[int] | None) -> dict[int, int] | None:
    return None if features is None else {feature: slot for slot, feature in enumerate(features)}


def indices(numbers: Sequence[int], device: torch.device) -> Tensor:
    """On the device, without waiting for the work that is queued on a GPU."""
    return torch.tensor(numbers, dtype=torch.long).to(device, non_blocking=device.type == "cuda")
