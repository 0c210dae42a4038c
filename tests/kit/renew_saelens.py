"""Rewrites tests/data/saelens: random dictionaries that SAELens saves, and the numbers that it gives for them.

SAELens is no dependency, so install it first (6.61.5 made these), then run `python -m tests.kit.renew_saelens`.
The numbers come from its classes, hooked into a TransformerLens model that is processed as each case says.
"""

import json
import shutil
import tempfile
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch
import transformers
from sae_lens import SAE, TrainingSAE
from transformer_lens import HookedTransformer, HookedTransformerConfig
from transformer_lens.pretrained.weight_conversions import convert_gpt2_weights, convert_llama_weights

from tests.kit import saes, tiny

CENTRED, FOLDED = {"center_writing_weights": True}, {"fold_ln": True}
MLP = {"hook": "mlp.hook_in", "hook_out": "hook_mlp_out"}
TRAINED_AS = ("batchtopk", "matryoshka_batchtopk")


@dataclass
class Case:
    architecture: str
    hook: str
    hook_out: str | None = None
    settings: dict = field(default_factory=dict)
    processing: dict = field(default_factory=dict)
    model: str = "gpt2"
    layers: tuple = (1,)
    flat: dict | None = None
    """If given, cfg.json is rewritten as before version 6, with these keys, and says nothing of processing."""


CASES = {
    "standard": Case("standard", "hook_resid_pre", layers=(0, 2)),
    "centred": Case("standard", "hook_resid_pre", processing=CENTRED),
    "centred-rms": Case("standard", "hook_resid_post", processing=CENTRED, model="llama"),
    "gated": Case("gated", "hook_resid_mid"),
    "jumprelu": Case(
        "jumprelu", "hook_attn_out", settings={"apply_b_dec_to_input": False}, processing=CENTRED
    ),
    "topk-rescaled": Case("topk", "hook_mlp_out", settings={"k": 7, "rescale_acts_by_decoder_norm": True}),
    "layer-norm": Case(
        "topk", "hook_resid_post", settings={"k": 4, "normalize_activations": "layer_norm"}, layers=(1, 3)
    ),
    "constant-norm": Case(
        "standard", "hook_resid_pre", None, {"normalize_activations": "constant_norm_rescale"}, CENTRED
    ),
    "batchtopk": Case("batchtopk", "hook_resid_post", settings={"k": 3}),
    "matryoshka": Case(
        "matryoshka_batchtopk", "hook_resid_post", None, {"k": 3, "matryoshka_widths": [4, 12]}
    ),
    "transcoder": Case("transcoder", "ln2.hook_normalized", "hook_mlp_out"),
    "skip-transcoder": Case("skip_transcoder", **MLP, processing=CENTRED | FOLDED),
    "jumprelu-transcoder": Case("jumprelu_transcoder", **MLP, model="llama"),
    "jumprelu-skip-transcoder": Case("jumprelu_skip_transcoder", **MLP, processing=FOLDED, model="llama"),
    "topk-skip-transcoder": Case(
        "topk_skip_transcoder", **MLP, settings={"k": 4, "normalize_activations": "constant_norm_rescale"}
    ),
    "version-1": Case(
        "standard",
        "hook_resid_pre",
        processing=CENTRED | FOLDED,
        flat={"hook_point": "blocks.1.hook_resid_pre"},
    ),
    "version-5": Case(
        "topk",
        "hook_resid_post",
        settings={"k": 4},
        flat={
            "hook_name": "blocks.1.hook_resid_post",
            "architecture": "standard",
            "activation_fn_str": "topk",
            "activation_fn_kwargs": {"k": 4},
            "normalize_activations": False,
            "sae_lens_training_version": "5.11.0",
        },
    ),
}


def hooked_model(folder, processing):
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder)
    shape = {"n_layers": tiny.LAYERS, "d_model": saes.WIDTH, "n_heads": 4, "d_head": 4, "d_mlp": 48}
    shape |= {"d_vocab": theirs.config.vocab_size, "n_ctx": theirs.config.max_position_embeddings}
    if theirs.config.model_type == "gpt2":
        config, convert = HookedTransformerConfig(**shape, act_fn="gelu_new"), convert_gpt2_weights
    else:
        rotary = {"positional_embedding_type": "rotary", "rotary_dim": 4, "n_key_value_heads": 2}
        norms = {"normalization_type": "RMS", "final_rms": True, "eps": theirs.config.rms_norm_eps}
        config = HookedTransformerConfig(**shape, **rotary, **norms, act_fn="silu", gated_mlp=True)
        convert = convert_llama_weights
    model = HookedTransformer(config)
    steps = dict.fromkeys(["fold_ln", "center_writing_weights", "center_unembed", "fold_value_biases"], False)
    model.load_and_process_state_dict(convert(theirs, config), **steps | processing)
    return model


def save(case, layer, folder):
    metadata = {"hook_name": f"blocks.{layer}.{case.hook}", "model_from_pretrained_kwargs": case.processing}
    shape = {"d_in": saes.WIDTH, "d_sae": saes.FEATURES}
    settings = {"architecture": case.architecture, **shape, **case.settings, "metadata": metadata}
    if case.hook_out:
        metadata["hook_name_out"] = f"blocks.{layer}.{case.hook_out}"
        settings |= {"d_out": saes.WIDTH, "apply_b_dec_to_input": False}
    if case.architecture in TRAINED_AS:
        in_training = saes.randomize(TrainingSAE.from_dict(settings))
        in_training.topk_threshold.fill_(0.7)
        in_training.save_inference_model(folder)
    else:
        saes.randomize(SAE.from_dict(settings)).save_model(folder)
    if case.flat:
        (folder / "cfg.json").write_text(json.dumps(shape | {"dtype": "torch.float32"} | case.flat))


def numbers(case, model, tokens, dictionaries):
    inputs, activations, rebuilt, real = {}, {}, [], []

    def hooks(at_output):
        for layer in dictionaries:
            block = model.blocks[layer]
            if case.hook == "mlp.hook_in":  # HookedTransformer has no hook point there
                yield block.mlp.register_forward_pre_hook(
                    lambda _, args, at=layer: inputs.update({at: args[0][0]})
                )
            else:
                reader = block.get_submodule(case.hook)
                yield reader.register_forward_hook(lambda _, __, x, at=layer: inputs.update({at: x[0]}))
            yield block.get_submodule(case.hook_out or case.hook).register_forward_hook(
                partial(at_output, layer)
            )

    def compare(layer, _, __, output):
        rebuilt.append(dictionaries[layer](inputs[layer])[-1])
        real.append(output[0, -1])

    def edit(layer, _, __, output):
        dictionary, x = dictionaries[layer], inputs[layer]
        activations[layer] = dictionary.encode(x)
        error = output - dictionary.decode(activations[layer])
        return dictionary.decode(saes.edited(dictionary.encode(x))) + error

    for at_output in (compare, edit):
        handles = list(hooks(at_output))
        logits = model(tokens)[0, -1]
        for handle in handles:
            handle.remove()
    return saes.numbers(activations, logits, rebuilt, real)


@torch.no_grad()
def main():
    shutil.rmtree(saes.SAELENS, ignore_errors=True)
    expected = {}
    with tempfile.TemporaryDirectory() as scratch:
        models = {kind: saes.save_model(Path(scratch, kind), kind) for kind in ("gpt2", "llama")}
        for seed, (name, case) in enumerate(CASES.items()):
            torch.manual_seed(seed)
            folders = {layer: saes.SAELENS / name / f"blocks.{layer}.{case.hook}" for layer in case.layers}
            for layer, folder in folders.items():
                save(case, layer, folder)
            dictionaries = {layer: SAE.load_from_disk(folder) for layer, folder in folders.items()}
            tokenizer = transformers.AutoTokenizer.from_pretrained(models[case.model])
            tokens = torch.tensor(
                [[tokenizer.bos_token_id, *tokenizer.encode(saes.PROMPT, add_special_tokens=False)]]
            )
            model = hooked_model(models[case.model], case.processing)
            expected[name] = {"model": case.model} | numbers(case, model, tokens, dictionaries)
    lines = [f"{json.dumps(name)}: {json.dumps(each)}" for name, each in expected.items()]
    (saes.SAELENS / "expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
