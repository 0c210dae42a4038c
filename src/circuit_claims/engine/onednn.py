"""On a CPU torch sends float32 products to MKL, which on recent AMD chips is much slower than oneDNN."""

import torch
from torch import Tensor, nn


class OneDnnLinear(nn.Module):
    """Shares its weights with the layer that it replaces."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = linear.weight, linear.bias

    def forward(self, x: Tensor) -> Tensor:
        if x.requires_grad:
            return nn.functional.linear(x.to_mkldnn(), self.weight, self.bias).to_dense()
        # The public way, above, copies its input and its output. This private operator does not, but has no
        # gradient. `test_float32_products_on_a_cpu`, in the benchmarks, times both against MKL.
        output: Tensor = torch.ops.mkldnn._linear_pointwise(x, self.weight, self.bias, "none", [], "")
        return output


def use_onednn(model: nn.Module) -> None:
    """For each float32 linear layer on an x86 CPU."""
    x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    if not (x86 and torch.backends.mkldnn.is_available()):
        return
    for name, module in list(model.named_modules()):
        if isinstance(module, nn.Linear) and module.weight.is_cpu and module.weight.dtype == torch.float32:
            model.set_submodule(name, OneDnnLinear(module))
