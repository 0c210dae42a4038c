"""Faster matrix products on an x86 CPU. `test_products_on_a_cpu`, in the benchmarks, times each against torch's."""

import math
from functools import cached_property
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers.pytorch_utils import Conv1D

from circuit_claims.models.architectures import linear_weight

_MOST_ROWS_FOR_ONEDNN = {"AVX2": 256, "AVX512": math.inf}
"""By what the CPU can do."""
_TYPICAL_ROWS, _ROWS_WORTH_UNPACKING = 256, 1200
_FEWEST_ROWS_WIDENED, _WEIGHTS_WIDENED = 8, 1 << 20
"""With fewer rows the copy costs more than it saves. So many weights at a time stay in the cache."""


class FasterLinear(nn.Module):
    """Shares its weights with the layer that it replaces."""

    def __init__(self, layer: nn.Linear | Conv1D) -> None:
        super().__init__()
        self.weight, self.bias = linear_weight(layer).detach(), layer.bias
        self._is_transposed = isinstance(layer, Conv1D)

    def as_it_came(self) -> Tensor:
        return self.weight.T.contiguous() if self._is_transposed else self.weight


class OneDnnLinear(FasterLinear):
    """torch sends float32 products to MKL. On AMD chips oneDNN is faster: for few rows, and with AVX-512."""

    def __init__(self, layer: nn.Linear | Conv1D, most_rows: float) -> None:
        super().__init__(layer)
        self._most_rows, self._multiplied = most_rows, self.weight
        self._for_mkl: Tensor | None = self.weight

    def pack(self) -> None:
        """Lays the weights out as oneDNN reads them, which it would otherwise do at every product."""
        self._multiplied = torch.ops.mkldnn._reorder_linear_weight(self.weight, _TYPICAL_ROWS)
        is_mapped = not self.weight.untyped_storage().resizable()  # so that keeping them takes no memory
        if self._most_rows == math.inf or not is_mapped:
            del self.weight
            self._for_mkl, self._most_rows = None, max(self._most_rows, _ROWS_WORTH_UNPACKING)

    @cached_property
    def weight(self) -> Tensor:  # type: ignore[override]
        """Once packed, the plain layout takes memory only where it is wanted."""
        with torch.inference_mode(False):  # it may be wanted for a gradient later
            return self._multiplied.to_dense()

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[:-1].numel() > self._most_rows:
            return linear(
                x, self._multiplied.to_dense() if self._for_mkl is None else self._for_mkl, self.bias
            )
        if x.requires_grad:
            product: Any = _Differentiable.apply
            return cast(Tensor, product(x, self._multiplied, self.bias, self.weight))
        return _one_dnn(x, self._multiplied, self.bias)


def _one_dnn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The public way, through `to_mkldnn`, copies its input and its output. This private operator does not."""
    return cast(Tensor, torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], ""))


class _Differentiable(torch.autograd.Function):
    """With respect to the input. That operator has no gradient of its own."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None, plain: Tensor) -> Tensor:
        context.weight = plain
        return _one_dnn(x, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _one_dnn(gradient, context.weight.T, None), None, None, None


class WidenedLinear(FasterLinear):
    """Without AVX-512, torch's 16-bit products are slow. These too add up in float32, and round once."""

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[:-1].numel() < _FEWEST_ROWS_WIDENED:
            return linear(x, self.weight, self.bias)
        outputs, inputs = self.weight.shape
        wide, result = x.float(), x.new_empty(*x.shape[:-1], outputs)
        step = max(1, _WEIGHTS_WIDENED // inputs)
        for some in (slice(start, start + step) for start in range(0, outputs, step)):
            bias = None if self.bias is None else self.bias[some].float()
            result[..., some] = linear(wide, self.weight[some].float(), bias)
        return result


def pack(model: nn.Module) -> None:
    """Once no other model shares the weights, so that each layer's are let go as they are packed."""
    for module in model.modules():
        if isinstance(module, OneDnnLinear):
            module.pack()


def speed_up_products(model: nn.Module) -> None:
    capability = torch.backends.cpu.get_cpu_capability()
    for name, layer in list(model.named_modules()):
        if not (isinstance(layer, nn.Linear | Conv1D) and layer.weight.is_cpu):
            continue
        if layer.weight.dtype != torch.float32:
            if capability == "AVX2":
                model.set_submodule(name, WidenedLinear(layer))
        elif capability in _MOST_ROWS_FOR_ONEDNN and torch.backends.mkldnn.is_available():
            model.set_submodule(name, OneDnnLinear(layer, _MOST_ROWS_FOR_ONEDNN[capability]))
