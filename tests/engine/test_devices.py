"""Every interface keeps its tensors on the model's device. That is all that a pretend GPU shows: no kernel runs."""

import numpy as np
import pytest
import torch
import transformers

import circuit_claims
from circuit_claims import Circuit, Edit, Patch, Site, Steer, Watch
from tests.kit import tiny
from tests.kit.second_device import GPU, pretend

PROMPT, DONOR, ANSWERS, ALL = "some text", "same test", ["a", "né e"], slice(None)
MANY = [f"donor {number}" for number in range(100, 160)]


def of_sites(lab):
    edits = [
        Steer(layer=1, toward=[PROMPT], away=[DONOR], norm=2, lasting=True),
        Patch(sites=[Site("pattern", 2, 1)], donor=DONOR),
        Patch(resid=[1], project_out=np.ones(tiny.WIDTH)),
        Patch(heads=[(2, 0)], donor=[DONOR, "some test"], position=ALL),
        Patch(mlp=[0], donor=DONOR, into=[Site("q", 2, 1), Site("logits")], through_mlps=True),
    ]
    watch = [Watch(name="attention", sites=[Site("pattern", 2, 0)], to=1)]
    return [
        *(lab.run(PROMPT, edit, answers=ANSWERS, watch=watch).logprob("né e") for edit in edits),
        [*map(ord, "".join(lab.generate([PROMPT, DONOR], edits[0], tokens=6)))],
        lab.loss([PROMPT, DONOR], edits[3]),
        lab.loss(
            [PROMPT],
            Patch(mlp=[1], donor=MANY, position=4),
            Steer(layer=1, toward=MANY, away=[DONOR], position=4),
        ),
        lab.read([PROMPT], edits[3], site=Site("v", 2)),
        lab.sweep([PROMPT], mlp=[1], answers=ANSWERS, logprobs=False).metric,
        lab.lens(PROMPT, answers=["a"]).logprobs,
        lab.sweep([PROMPT], heads=[(2, 0), (2, 1)], donors=[DONOR], answers=ANSWERS, loss=True).loss,
    ]


def of_edges(lab):
    found = lab.attribute([PROMPT], donors=[DONOR], answers=ANSWERS, steps=2)
    return [
        found.scores,
        lab.run(PROMPT, Circuit(edges=found.edges[::9], donor=DONOR), answers=["a"]).logprob("a"),
    ]


def of_features(lab):
    features = [(layer, index) for layer in range(3) for index in range(20)]
    edit = Edit(features=features, scale=2, donor=DONOR, lasting=True)
    return [
        lab.run(PROMPT, edit, answers=ANSWERS, watch=["all"]).logprob("né e"),
        lab.sweep([PROMPT], features=features * 5, answers=["a"]).logprobs,
        lab.run(PROMPT, Edit(features=features, scale=2, donor=MANY), answers=["a"]).logprob("a"),
        len(str(lab.active(PROMPT))),
        len(str(lab.promotes(features[:2]))),
        lab.engine().reconstruction_errors([PROMPT], [1]),
    ]


def assert_the_same_on_both(monkeypatch, load, *jobs):
    lab = load()
    expected = [result for job in jobs for result in job(lab)]
    with pretend(monkeypatch):
        lab = load()
        found = [result for job in jobs for result in job(lab)]
        assert lab.engine().network.model.device == GPU
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("kind", ["gemma2", "gpt2", "gptj", "gpt_oss", "qwen3_5_text"])
def test_sites_and_edges(tmp_path, monkeypatch, kind):
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip("needs transformers 5")
    folder, jobs = tiny.save_model(tmp_path, kind), [of_sites] + [of_edges] * (kind != "qwen3_5_text")
    assert_the_same_on_both(monkeypatch, lambda: circuit_claims.load(folder, device="cpu"), *jobs)


@pytest.mark.parametrize("setup", ["gemma2", "qwen3-topk", "gemma2-cross-layer"])
def test_features(tmp_path, monkeypatch, setup):
    subject = tiny.subject(tmp_path, setup)
    (path := tmp_path / "subject.toml").write_text(
        f"model = '{subject.model}'\ntranscoders = '{subject.transcoders}'\n[supernodes]\nall = [[1, 0], [2, 3]]"
    )
    assert_the_same_on_both(monkeypatch, lambda: circuit_claims.load(path, device="cpu"), of_features)


def test_a_tensor_that_is_left_on_the_host_is_caught(tmp_path, monkeypatch):
    lab = circuit_claims.load(tiny.save_model(tmp_path, "gpt2"))
    with pretend(monkeypatch):
        lab.run(PROMPT)
        monkeypatch.setattr(
            "circuit_claims.engine.batch.upload", lambda numbers, _: torch.from_numpy(numbers)
        )
        with pytest.raises(RuntimeError, match="same device"):
            lab.run(DONOR)
