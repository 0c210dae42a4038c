"""What features promote, against the model's own weights."""

from pathlib import Path

import pytest
import torch

import circuit_claims
from circuit_claims import ClaimsError, NotTested
from tests.kit import tiny
from tests.kit.plain import modules, plain
from tests.test_sites import Coordinates


def best_tokens(lab, logits, top=5):
    return [lab.engine().vocabulary.continuation((id,)) for id in logits.topk(top).indices.tolist()]


def test_a_neuron_of_gpt2_goes_through_the_final_norm_without_its_bias(tmp_path):
    lab = circuit_claims.load(tiny.save_model(tmp_path, "gpt2"), device="cpu")
    model, features = plain(lab.engine()), [(3, 7), (0, 47), (3, 1)]
    promoted = lab.promotes(features)
    assert list(promoted) == features
    for layer, index in features:
        row = modules(model, layer)[2].weight[index]
        logits = model.lm_head.weight @ ((row - row.mean()) * model.transformer.ln_f.weight)
        assert promoted[layer, index] == best_tokens(lab, logits)


@pytest.mark.parametrize("hook", ["attn.hook_z", "mlp.hook_out", "hook_mlp_out"])
def test_a_direction_goes_through_what_lies_between_its_site_and_the_stream(tmp_path, hook):
    lab = circuit_claims.load(tiny.save_model(tmp_path, "gemma2"), device="cpu")
    engine = lab.engine()
    engine.dictionary = Coordinates(engine.checkpoint, engine.device, engine.dtype)
    engine.dictionary.output_hook, model = hook, plain(engine)
    engine.dictionary.decoder = lambda *_: torch.linspace(-1, 1, tiny.WIDTH)[None, None]
    (block, attention_out, _), row = modules(model, 2), torch.linspace(-1, 1, tiny.WIDTH)
    written = {
        "attn.hook_z": attention_out(row) * (1 + block.post_attention_layernorm.weight),
        "mlp.hook_out": row * (1 + block.post_feedforward_layernorm.weight),
        "hook_mlp_out": row,
    }[hook]
    logits = model.lm_head.weight @ (written * (1 + model.model.norm.weight))
    assert lab.promotes([(2, 0)], top=9)[2, 0] == best_tokens(lab, logits, 9)


def test_promoted_tokens_accumulate_in_the_record_and_replay(options, run_pytest):
    Path("test_mine.py").write_text(
        "import pytest\nfrom circuit_claims import Outcome\n"
        "@pytest.mark.claim('promotes')\n"
        "@pytest.mark.parametrize('index, top, ticker', [(0, 3, 'INR'), (2, 2, 'GBP'), (0, 1, 'INR')])\n"
        "def test_it(lab, check, index, top, ticker):\n"
        "    '''Each promotes its ticker.'''\n"
        "    tokens = lab.promotes([(1, index)], top)[1, index]\n"
        "    check(Outcome(len(tokens) == top and tokens[0] == ticker, 'it is first'))\n"
    )
    done = run_pytest("test_mine.py", "--claims-subject=planted.toml")
    assert done.verdicts() == {"promotes": "holds"}
    stored = done.record.runs[0].derived["promotes"]
    assert {name: len(tokens) for name, tokens in stored.items()} == {"1/0": 3, "1/2": 2}
    replay = circuit_claims.load(done.folder)
    assert replay.promotes([(1, 0), (1, 2)], top=2) == {(1, 0): stored["1/0"][:2], (1, 2): stored["1/2"]}
    for features, top in [([(1, 2)], 3), ([(1, 1)], 1)]:
        with pytest.raises(NotTested, match="no such measurement"):
            replay.promotes(features, top)


@pytest.mark.parametrize(
    ("features", "top", "message"),
    [([(1, 999)], 5, "out of range"), ((1, 0), 5, "write a list"), ([(1, 0)], 0, "top")],
)
def test_features_that_are_not_there_are_refused(options, features, top, message):
    with pytest.raises(ClaimsError, match=message):
        circuit_claims.load("planted.toml").promotes(features, top)
