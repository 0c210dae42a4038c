"""On a CPU torch sends float32 products to MKL. On AMD chips oneDNN is faster: for few rows, and with AVX-512."""

import math

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

_MOST_ROWS = {"AVX2": 200, "AVX512": math.inf}
"""By what the CPU can do, the most that oneDNN is given."""


class OneDnnLinear(nn.Module):
    """Shares its weights with the layer that it replaces."""

    def __init__(self, layer: nn.Linear | Conv1D, most_rows: float) -> None:
        super().__init__()
        weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight  # GPT-2 stores it transposed
        self.weight, self.bias = nn.Parameter(weight, requires_grad=False), layer.bias
        self._most_inputs = most_rows * weight.shape[1]

    def forward(self, x: Tensor) -> Tensor:
        # For a gradient, oneDNN would copy a transposed weight at each call.
        if x.numel() > self._most_inputs or (x.requires_grad and not self.weight.is_contiguous()):
            return nn.functional.linear(x, self.weight, self.bias)
        if x.requires_grad:
            return nn.functional.linear(x.to_mkldnn(), self.weight, self.bias).to_dense()
        # The public way, above, copies its input and its output. This private operator does not, but has no
        # gradient. `test_float32_products_on_a_cpu`, in the benchmarks, times both against MKL.
        output: Tensor = torch.ops.mkldnn._linear_pointwise(x, self.weight, self.bias, "none", [], "")
        return output


def use_onednn(model: nn.Module) -> None:
    """For each float32 linear layer on an x86 CPU."""
    most_rows = _MOST_ROWS.get(torch.backends.cpu.get_cpu_capability())
    if not (most_rows and torch.backends.mkldnn.is_available()):
        return
    for name, layer in list(model.named_modules()):
        if (
            isinstance(layer, nn.Linear | Conv1D)
            and layer.weight.is_cpu
            and layer.weight.dtype == torch.float32
        ):
            model.set_submodule(name, OneDnnLinear(layer, most_rows))
