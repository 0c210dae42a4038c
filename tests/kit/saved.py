"""Checkpoints as one major version of transformers saves them, with the numbers that it gets from them.

`python -m tests.kit.saved` renews tests/data/transformers-N.json for the installed version. The file holds
each folder's small files; its weights follow from their names, so that any version can rebuild the folder.
"""

import json
import tempfile
import zlib
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

DATA = Path(__file__).parents[1] / "data"
TOKENS = torch.arange(3, 27, device="cpu")[None]
PROMPTS = ["ab c", " a", "<|im_start|>a b"]

_SHAPE = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 32}
_SHAPE |= {"max_position_embeddings": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_GATED = _SHAPE | {"intermediate_size": 24, "num_key_value_heads": 1, "head_dim": 8, "rope_theta": 50.0}
_SLIDING = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
_LINEAR = {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}
_GEMMA_3 = _GATED | _SLIDING | _LINEAR | {"rope_local_base_freq": 20.0, "query_pre_attn_scalar": 8}
_LONGER = {"factor": 4.0, "original_max_position_embeddings": 16}
_LLAMA_3 = _LONGER | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
VARIANTS = {
    "llama": ("llama", _GATED),
    "llama-tied-linear": ("llama", _GATED | _LINEAR | {"tie_word_embeddings": True}),
    "llama-3": ("llama", _GATED | {"rope_scaling": _LLAMA_3}),
    "llama-dynamic": ("llama", _GATED | {"rope_scaling": {"type": "dynamic", "factor": 2.0}}),
    "qwen3-yarn": ("qwen3", _GATED | {"rope_scaling": _LONGER | {"rope_type": "yarn", "factor": 2.0}}),
    "qwen2-sliding": (
        "qwen2",
        _GATED | {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1},
    ),
    "mistral": ("mistral", _GATED | {"sliding_window": 6}),
    "gemma2-untied": (
        "gemma2",
        _GATED | _SLIDING | {"query_pre_attn_scalar": 8, "tie_word_embeddings": False},
    ),
    "gemma3-text": ("gemma3_text", _GEMMA_3),
    "gemma3": ("gemma3", {"text_config": _GEMMA_3, "vision_config": _VISION | {"image_size": 32}}),
    "gpt2": ("gpt2", _SHAPE),
    "gpt-neox": ("gpt_neox", _SHAPE | {"intermediate_size": 24, "rotary_pct": 0.5, "rotary_emb_base": 50}),
}


def llama_2_tokenizer(words=("INR", "\u2581INR"), letters="\u2581abcINR:;\n"):
    """It puts a space before all that it encodes, and takes one off all that it decodes."""
    merges = []
    for word in words:
        space, rest = ("\u2581", word[1:]) if word.startswith("\u2581") else ("", word)
        merges += [(rest[:n], rest[n]) for n in range(1, len(rest))] + [(space, rest)] * bool(space)
    merges = list(dict.fromkeys(merges))
    pieces = dict.fromkeys(["<unk>", "<s>", "</s>", *letters, *map("".join, merges)])
    backend = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges, unk_token="<unk>"))
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("\u2581"), normalizers.Replace(" ", "\u2581")]
    )
    backend.decoder = decoders.Sequence(
        [decoders.Replace("\u2581", " "), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    roles = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **roles)


def _save_chat_tokenizer(folder):
    """Like Qwen's, it has no BOS. Unlike it, it puts a space before a prompt."""
    pieces = ["a", "b", "c", "\u0120", "<|endoftext|>"]
    backend = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    backend.pre_tokenizer, backend.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=True),
        decoders.ByteLevel(),
    )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token="<|endoftext|>",
        additional_special_tokens=["<|im_start|>"],
        add_prefix_space=True,
    ).save_pretrained(folder)


def _save_weights(folder, shapes):
    tensors = {}
    for key, shape in shapes.items():
        values = np.random.RandomState(zlib.crc32(key.encode())).normal(
            "norm" in key or "ln_" in key, 0.3, shape
        )
        tensors[key] = torch.from_numpy(values).float()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def rebuild(folder, version, variant):
    """Writes the folder. Returns the logits and the prompts' tokens that its author got."""
    saved = json.loads((DATA / f"transformers-{version}.json").read_text())
    folder.mkdir()
    model = saved["models"][variant]
    for name, content in (saved["tokenizer"] | {"config.json": model["config"]}).items():
        (folder / name).write_text(json.dumps(content))
    _save_weights(folder, model["shapes"])
    return torch.tensor(model["logits"], device="cpu"), saved["prompts"]


def _record_model(folder, kind, settings):
    config = transformers.AutoConfig.for_model(kind, **json.loads(json.dumps(settings)))
    transformers.AutoModelForCausalLM.from_config(config).to(torch.bfloat16).save_pretrained(folder)
    shapes = {key: list(tensor.shape) for key, tensor in load_file(folder / "model.safetensors").items()}
    _save_weights(folder, shapes)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    logits = [round(logit, 6) for logit in model(TOKENS).logits[0, -1].tolist()]
    return {"config": json.loads((folder / "config.json").read_text()), "shapes": shapes, "logits": logits}


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _save_chat_tokenizer(folder)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        saved = {
            "tokenizer": {path.name: json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))},
            "prompts": {prompt: tokenizer.encode(prompt, add_special_tokens=False) for prompt in PROMPTS},
            "models": {variant: _record_model(folder / variant, *how) for variant, how in VARIANTS.items()},
        }
    version = transformers.__version__.partition(".")[0]
    (DATA / f"transformers-{version}.json").write_text(json.dumps(saved) + "\n")


if __name__ == "__main__":
    main()
