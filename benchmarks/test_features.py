"""Each of `features.py`, small and large, against plain transformers on the same weights."""

import json
from itertools import count

import pytest
import torch
import transformers
from safetensors.torch import save_file

import circuit_claims
from benchmarks.conftest import seconds
from benchmarks.features import FEATURES, sentence

SMALL, LARGE = 4, 6000 if torch.cuda.is_available() else 600
TAGS = count()


def save_sae(folder, **architecture):
    """Random, as SAELens saves one, and as large as those published for GPT-2."""
    hook, width, size = "blocks.8.hook_resid_pre", 768, 24576
    metadata = {"hook_name": hook, "model_from_pretrained_kwargs": {"center_writing_weights": False}}
    config = {"d_in": width, "d_sae": size, "apply_b_dec_to_input": True, "normalize_activations": "none"}
    (folder / hook).mkdir()
    (folder / hook / "cfg.json").write_text(
        json.dumps(config | architecture | {"metadata": metadata | {"sae_lens_version": "6.0.0"}})
    )
    torch.manual_seed(0)
    weights = {"W_enc": torch.randn(width, size) / 28, "W_dec": torch.randn(size, width) / 28}
    biases = {"b_enc": torch.zeros(size), "b_dec": torch.zeros(width)}
    save_file(weights | biases, folder / hook / "sae_weights.safetensors")
    return folder


@pytest.fixture(scope="module")
def labs(tmp_path_factory):
    kinds = {"relu": {"architecture": "standard"}, "topk": {"architecture": "topk", "k": 32}}
    return {
        name: circuit_claims.load(
            "openai-community/gpt2", transcoders=save_sae(tmp_path_factory.mktemp(name), **kind)
        )
        for name, kind in kinds.items()
    }


@pytest.fixture(scope="module")
def plain_pass(labs):
    """The seconds that transformers takes over one of the prompts."""
    engine = labs["relu"].engine()
    model = transformers.AutoModelForCausalLM.from_pretrained(engine.checkpoint.folder).to(engine.device)
    tokens = torch.tensor([engine.vocabulary.prompt(sentence(0, "Mary"))], device=engine.device)
    with torch.no_grad():
        return seconds(lambda: model(tokens, use_cache=False).logits[0, -1, 0].item(), 15)


@pytest.mark.parametrize(
    ("name", "sae"),
    [(name, "relu") for name in FEATURES if name != "ablate every feature"]
    + [(name, "topk") for name in ("set a feature", "sweep features", "ablate every feature")],
)
def test_feature(labs, plain_pass, timed, report, name, sae):
    """Each time includes making the requests."""
    small = seconds(lambda: FEATURES[name](labs[sae], SMALL, next(TAGS)), rounds=3)
    large, results = timed(lambda: FEATURES[name](labs[sae], LARGE, next(TAGS)), rounds=1, warmup=0)
    assert len(results) > SMALL
    report(
        pass_seconds=plain_pass,
        passes_for_four=small / plain_pass,
        of_many=len(results),
        in_one_pass=len(results) * plain_pass / large,
    )
