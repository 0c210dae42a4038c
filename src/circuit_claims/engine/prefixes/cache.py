"""A prefix cache: for clean tokens, each layer's keys and values, and the stream that enters it.

A token gets a slot when it is first seen, and that is filled when it is seen again. So prompts that never come back
take no memory, and next to no time.
"""

from collections.abc import Hashable

import numpy as np
import torch
from torch import Tensor

from circuit_claims.engine.plan.tree import ROOT
from circuit_claims.models.anatomy import Anatomy

NO_SLOT = ROOT - 1
_CPU_BYTES, _GPU_SHARE = 1 << 28, 32
_MOST_TOKENS = 1 << 13


def capacity(anatomy: Anatomy, device: torch.device, dtype: torch.dtype) -> int:
    """In tokens. Linear attention has no keys to keep, and on Gemma-4 a token cannot start at a later layer."""
    if not anatomy.is_a_sum or any("z" in layer.lacks for layer in anatomy.layers):
        return 0
    budget = _CPU_BYTES
    if device.type == "cuda":
        budget = torch.cuda.get_device_properties(device).total_memory // _GPU_SHARE
    numbers = sum(
        2 * layer.key_heads * layer.d_head + anatomy.width("resid_pre", 0) for layer in anatomy.layers
    )
    return min(_MOST_TOKENS, budget // (numbers * dtype.itemsize))


class PrefixCache:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.layers = np.zeros(capacity, np.int64)
        """By slot, how many layers it holds. A token never has more than the one before it."""
        self._slots: dict[tuple[int, int], int] = {}
        self._tables: dict[Hashable, Tensor] = {}

    def __len__(self) -> int:
        """Slots are numbered in the order in which their tokens were first seen."""
        return len(self._slots)

    def slot(self, parent: int, token: int) -> int:
        """Of `token` after the one in the slot `parent`, or after ROOT."""
        if len(self._slots) < self.capacity:
            return self._slots.setdefault((parent, token), len(self._slots))
        return self._slots.get((parent, token), NO_SLOT)

    def get(self, name: Hashable, slots: Tensor) -> Tensor:
        return self._tables[name].index_select(0, slots)

    def put(self, name: Hashable, slots: Tensor, rows: Tensor) -> None:
        if name not in self._tables:
            with torch.inference_mode(False):  # so that it can be written in either mode
                self._tables[name] = torch.empty(
                    self.capacity, *rows.shape[1:], dtype=rows.dtype, device=rows.device
                )
        self._tables[name].index_copy_(0, slots, rows)
