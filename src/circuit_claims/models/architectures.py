"""The architectures that the engine runs, and the places in a layer that features read and write."""

from dataclasses import dataclass
from typing import Any

from circuit_claims.errors import ClaimsError


@dataclass(frozen=True)
class Architecture:
    """Names of modules in `model.layers[i]`. All share `input_layernorm`, `self_attn` and a gated `mlp`."""

    before_mlp: str
    after_attention: str | None = None
    after_mlp: str | None = None
    scales_embeddings: bool = False


_LLAMA = Architecture("post_attention_layernorm")
_GEMMA = Architecture(
    "pre_feedforward_layernorm", "post_attention_layernorm", "post_feedforward_layernorm", True
)
ARCHITECTURES = {"gemma2": _GEMMA, "gemma3_text": _GEMMA, "gemma3": _GEMMA, "llama": _LLAMA, "qwen3": _LLAMA}

# TransformerLens's names, as transcoder configs use them.
INPUT_HOOKS = ("hook_resid_mid", "ln2.hook_normalized", "mlp.hook_in", "mlp.hook_post")
OUTPUT_HOOKS = ("mlp.hook_out", "hook_mlp_out")


def architecture_of(config: dict[str, Any], name: str) -> Architecture:
    kind = config.get("model_type")
    if kind not in ARCHITECTURES:
        raise ClaimsError(f"{name}: architecture {kind!r} is not supported: use {', '.join(ARCHITECTURES)}")
    for key in ("quantization_config", "use_bidirectional_attention"):
        if config.get(key):
            raise ClaimsError(f"{name}: {key} is not supported: use the plain causal checkpoint")
    return ARCHITECTURES[kind]
