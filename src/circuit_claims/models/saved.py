"""One dictionary that SAELens or sparsify saved, as its cfg.json describes it."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from circuit_claims.models.checkpoint import Checkpoint
from circuit_claims.models.coding import Coding
from circuit_claims.models.layouts import Key

MODULE = re.compile(r"(?:.*[\W_])?(?:layers|h)\.(?P<layer>\d+)(?:\.(?P<module>[\w.]+))?")
"""The name of a transformers block, or of a module in one, after any prefix."""


class Hooks(NamedTuple):
    layer: int
    input: str
    output: str


@dataclass(frozen=True)
class Saved:
    hooks: Hooks
    coding: Coding
    width: int
    size: int
    file: str
    shapes: dict[str, tuple[int, ...]]
    """Every tensor that the file must hold, by its name there."""
    keys: dict[str, Key]
    """The tensors that it stores under another name than ours, or transposed."""
    unit_decoder: bool = False
    """Whether the length of each decoder row counts as part of its feature's activation."""


def module_hooks(name: str, transcodes: bool, checkpoint: Checkpoint) -> Hooks:
    """From a transformers module's name. An SAE is of its output; a transcoder goes from its input to that."""
    names = checkpoint.architecture
    match = MODULE.fullmatch(name)
    outputs = {None: "hook_resid_post", names.mlp: "mlp.hook_out"}
    inputs = {None: "hook_resid_pre", names.mlp: "mlp.hook_in"}
    if not transcodes and not names.after_attention:
        outputs[names.attention_out.partition(".")[0]] = "hook_attn_out"
    if not match or match["module"] not in outputs:
        known = ", ".join(".".join(filter(None, [names.blocks, "N", module])) for module in outputs)
        raise ValueError(f"hookpoint {name!r} is not supported: use one of {known}")
    output = outputs[match["module"]]
    return Hooks(int(match["layer"]), inputs[match["module"]] if transcodes else output, output)
