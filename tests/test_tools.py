"""`discover`, `train` and `graph`, as commands."""

import tomllib
from pathlib import Path

import pytest
import tomlkit
from safetensors.torch import load_file, save_file

import circuit_claims
from circuit_claims.engine.fast import FastEngine
from tests.kit import planted, tiny

SOURCE = ["--study=study.toml", "--model=planted-model", "--transcoders=planted-transcoders"]


def test_discover_finds_the_planted_features_without_seeing_a_tested_member(
    cli, verify, options, monkeypatch
):
    from circuit_claims.models.tokens import Vocabulary

    # The strongest of India's selective features writes nothing that the answer reads, so only edits tell.
    tensors = load_file("planted-transcoders/layer_1.safetensors")
    tensors["W_enc"][6], tensors["W_dec"][6] = (
        9 * tensors["W_enc"][0],
        tensors["W_dec"][0].roll(planted.SPARE),
    )
    tensors["W_dec"][6, planted.TICKER] = -0.05
    save_file(tensors, "planted-transcoders/layer_1.safetensors")
    with monkeypatch.context() as patch:
        prompts, prompt = set(), Vocabulary.prompt
        patch.setattr(Vocabulary, "prompt", lambda self, text: prompts.add(text) or prompt(self, text))
        assert cli("discover", *SOURCE, "--out=new/found.toml").code == 0
    assert prompts == {f"in {city}:" for city in ("Pune", "Jaipur", "Leeds", "Glasgow")}
    assert tomllib.loads(Path("new/found.toml").read_text())["supernodes"] == planted.SUPERNODES
    assert verify("--study=study.toml", "--subject=new/found.toml").code == 0
    assert "does not exist yet" in cli("discover", *SOURCE, "--out=new/found.toml").text


def test_a_study_with_no_discovery_members_is_split_and_the_record_says_so(cli, verify, options):
    groups = {
        name: {"answer": g["answer"], "members": g["members"]} for name, g in planted.STUDY["groups"].items()
    }
    Path("study.toml").write_text(tomlkit.dumps({"template": "in {}:", "groups": groups}))
    cli("discover", *SOURCE, "--out=found.toml")
    cases = verify("--study=study.toml", "--subject=found.toml").cases("fires")
    assert [id for id, case in cases.items() if "seen" in case.marks] == ["Mumbai", "London"]


def test_contrasts_rule_out_features_that_fire_on_them(cli, tmp_path):
    planted.build(tmp_path, lahore_is_indian=True)
    groups = {name: g | {"neighbours": []} for name, g in planted.STUDY["groups"].items()}
    Path("study.toml").write_text(tomlkit.dumps(planted.STUDY | {"groups": groups, "contrasts": ["Lahore"]}))
    assert "India: no selective feature" in cli("discover", *SOURCE, "--contrasts", "--out=found.toml").text


def test_with_no_transcoders_neurons_are_the_features_under_their_own_rule(cli, verify, options):
    assert "India: 1/0\nUnited Kingdom: 1/1" in cli("discover", *SOURCE[:2], "--out=neurons.toml").text
    done = verify("--study=study.toml", "--subject=neurons.toml")
    assert [id for id, verdict in done.verdicts().items() if verdict != "holds"] == ["snapshot"]
    assert "a different rule" in done.cases("selective")["London-India"].rule


@pytest.mark.parametrize(("flaws", "verdict"), [({}, "holds"), ({"inert": True}, "refuted")])
def test_the_end_to_end_path(verify, tmp_path, flaws, verdict):
    done = verify(
        *planted.build(tmp_path, **flaws), "--reference", "-k", "path or parity", marks="gpu", figures=True
    )
    assert (done.verdicts()["end-to-end"], done.verdicts()["engine-parity"]) == (verdict, "holds")
    assert done.record.runs[0].derived["path"]["read_at"]["-1"] == pytest.approx(1, abs=0.01)


def test_the_same_claims_run_through_circuit_tracer(verify, options):
    fast, reference = verify(*options), verify(*options, "--engine", "circuit-tracer", out="reference")
    assert reference.verdicts() == fast.verdicts() | {"engine-parity": "holds"}
    assert reference.record.runs[0].provenance.engine == "circuit-tracer"


def test_parity_on_a_subject_can_fail(verify, options, monkeypatch):
    from circuit_claims.engine.network import Network

    logits = Network.logits
    monkeypatch.setattr(Network, "logits", lambda self, resid: logits(self, resid) * 1.01)
    assert verify(*options, "--reference", "-k", "parity").verdicts()["engine-parity"] == "refuted"


def test_a_hosted_set_may_lie_in_a_subfolder_and_list_files_in_another_repository(
    hub, tiny_subject, tmp_path
):
    local = tiny_subject("gemma2-npz")
    listed = [f"hf://them/weights/params_{i}.npz?revision={'b' * 40}" for i in range(tiny.LAYERS)]
    tiny.save_config(tmp_path / "set/wide", tiny.SETUPS["gemma2-npz"][1], transcoders=listed)
    hub.serve("us/set", tmp_path / "set")
    hub.serve("them/weights", Path(local.transcoders), "b" * 40)
    hosted = local.model_copy(update={"transcoders": "us/set/wide@main", "supernodes": {}})
    edit = circuit_claims.Edit(features=[(2, 1)], value=5)
    requests = [circuit_claims.Request(prompt="some text", edits=[edit])]
    engine = FastEngine(hosted, "cpu")
    assert engine.measure(requests) == FastEngine(local, "cpu").measure(requests)
    assert hub.downloads == ["us/set/wide/config.yaml", "them/weights/params_2.npz"]
    assert engine.dictionary.pinned() == f"us/set/wide@{'a' * 40}"
