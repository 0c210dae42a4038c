"""Means over many donors are taken once, and equal those that are taken beside the prompts."""

from functools import cache
from itertools import product

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import circuit_claims
from circuit_claims import Circuit, Edit, Patch, Request, Site, Steer
from circuit_claims.engine.fast import FastEngine
from circuit_claims.engine.means import means
from circuit_claims.engine.means.averager import Averager
from tests.kit import tiny
from tests.kit.any_request import WRITABLE, any_request, sites_of
from tests.kit.requests import EVERY_FEATURE, EVERY_HEAD, gap

DONORS = [f"in {''.join(letters)} is" for letters in product("abcde", repeat=3)]
PROMPTS, ALL = ["in abz is", "in zzz is", "on abc at"], slice(None)
MEAN = Patch(heads=[(1, 2)], donor=DONORS, position=ALL)
CONTRAST = Steer(layer=1, toward=DONORS[:60], away=DONORS[60:], lasting=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return cache(lambda kind: tiny.save_model(tmp_path_factory.mktemp(kind), kind))


def both_ways(engines, requests):
    """With every mean taken beside the prompts, and with all that can be taken beforehand, in small batches."""
    beside, beforehand = engines
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(means, "_MANY_TOKENS", np.inf)
        expected = beside.measure(requests)
        patch.setattr(means, "_MANY_TOKENS", 0)
        found = beforehand.measure(requests)
    assert [each.idle_edits for each in found] == [each.idle_edits for each in expected]
    return max(map(gap, expected, found, strict=True))


@pytest.fixture(scope="module", params=["gemma2", "qwen3-topk", "gemma2-cross-layer"])
def engines(request, tiny_subject):
    beside, beforehand = (FastEngine(tiny_subject(request.param), "cpu") for _ in range(2))
    beforehand.batch_tokens = 40
    return beside, beforehand


@settings(max_examples=10, phases=[Phase.generate])
@given(data=st.data())
def test_any_edits_give_the_same_either_way(engines, data):
    requests = data.draw(st.lists(any_request(engines[0].checkpoint.anatomy), min_size=3, max_size=3))
    assert both_ways(engines, requests) < 1e-3


def test_each_site_and_features_give_the_same_either_way(engines):
    donors, anatomy = DONORS[::9], engines[0].checkpoint.anatomy
    edits = [
        Patch(sites=sites_of(anatomy, kind, [1])[-1:], donor=donors[1:], position=ALL) for kind in WRITABLE
    ]
    edits += [
        Patch(heads=[(0, 1)], donor=donors, into=[Site("q", 2, 1)], position=ALL),
        Edit(features=EVERY_FEATURE[::3], scale=2, donor=donors, position=ALL),
        Edit(features=EVERY_FEATURE[::5], scale=2, donor=donors),
        Steer(layer=2, toward=donors, away=PROMPTS[:1], norm=3),
    ]
    requests = [Request(prompt=PROMPTS[0], edits=[edit], answers=["a"]) for edit in edits]
    assert max(both_ways(engines, some) for some in [requests, *([each] for each in requests)]) < 1e-3


def tokens_run(lab, job):
    """What the job gives, and how many tokens it took."""
    counts = []
    embeddings = lab.engine().network.decoder.get_input_embeddings()
    with embeddings.register_forward_pre_hook(lambda _, inputs: counts.append(inputs[0].numel())):
        return job(lab), sum(counts)


ASKED = {"donors": [DONORS] * 3, "answers": ["a", "b"]}
CIRCUIT = Circuit(edges=[(Site("embed"), Site("v", 2)), (Site("z", 2, 1), Site("logits"))], donor=DONORS)
JOBS = {
    "run": lambda lab: [lab.run(each, CIRCUIT, answers=["a"]).logprob("a") for each in PROMPTS],
    "sweep": lambda lab: lab.sweep(PROMPTS, heads=EVERY_HEAD[:3], positions=[ALL], **ASKED).metric,
    "read": lambda lab: lab.read(PROMPTS, MEAN, site=Site("resid_post", 2)),
    "loss": lambda lab: lab.loss(PROMPTS, MEAN),
    "generate": lambda lab: [*map(ord, "".join(lab.generate(PROMPTS, CONTRAST, tokens=4)))],
    "attribute": lambda lab: lab.attribute(PROMPTS, steps=2, **ASKED).scores,
}


@pytest.mark.parametrize("kind", ["gpt2", "gemma2"])
@pytest.mark.parametrize("job", JOBS)
def test_each_interface_runs_the_donors_once(folder, monkeypatch, kind, job):
    def load():
        lab = circuit_claims.load(folder(kind), device="cpu")
        lab.engine().batch_tokens = 100
        return lab

    found, tokens = tokens_run(load(), JOBS[job])
    monkeypatch.setattr(means, "_MANY_TOKENS", np.inf)
    expected, beside = tokens_run(load(), JOBS[job])
    np.testing.assert_allclose(found, expected, atol=1e-4, rtol=1e-4)
    assert tokens < beside / 2


def test_a_loop_over_heads_runs_them_twice(folder):
    lab = circuit_claims.load(folder("gpt2"), device="cpu")
    jobs = (lambda lab, at=at: lab.run(PROMPTS[0], Patch(heads=[at], donor=DONORS)) for at in EVERY_HEAD)
    assert sum(tokens_run(lab, job)[1] > len(DONORS) for job in jobs) == 2


def test_what_is_kept_is_bounded_and_a_result_does_not_depend_on_it(folder, monkeypatch):
    def read(lab):
        edits = (Patch(mlp=[1], donor=DONORS[start:]) for start in range(3))
        return [lab.read(PROMPTS, edit, site=Site("resid_post", 2)) for edit in edits]

    expected = read(circuit_claims.load(folder("gpt2"), device="cpu"))
    for most in (3000, 10):  # room for one mean, and for none
        monkeypatch.setattr(means, "_MOST_NUMBERS", most)
        lab = circuit_claims.load(folder("gpt2"), device="cpu")
        np.testing.assert_allclose(read(lab), expected, atol=1e-4)
        assert sum(map(len, lab.engine()._means._kept.values())) == (most > 10)


def test_runs_share_donors_that_cannot_be_averaged_beforehand(folder):
    lab = circuit_claims.load(folder("gpt2"), device="cpu")
    lab.engine().batch_tokens = 256
    lasting = Patch(heads=[(1, 2)], donor=DONORS, lasting=True)
    _, for_one = tokens_run(lab, lambda lab: lab.read(PROMPTS[:1], lasting, site=Site("resid_post", 2)))
    _, for_many = tokens_run(lab, lambda lab: lab.read(DONORS[:20], lasting, site=Site("resid_post", 2)))
    assert 256 < for_one < for_many < 2 * for_one


def test_a_mean_that_changes_nothing_is_idle_however_the_donors_pass_rounds(folder, monkeypatch):
    lab, part = circuit_claims.load(folder("gemma2"), device="cpu"), Averager.part
    monkeypatch.setattr(Averager, "part", lambda *given: {at: 1.01 * its for at, its in part(*given).items()})
    edits = [
        Patch(mlp=[2], donor=DONORS, position=2),  # where all begin as the prompt does
        Steer(layer=2, toward=DONORS, away=DONORS[::-1], norm=5),
        Patch(mlp=[2], donor=DONORS, position=4),
    ]
    measured = lab.engine().measure([Request(prompt=PROMPTS[0], edits=[edit]) for edit in edits])
    assert [each.idle_edits for each in measured] == [(0,), (0,), ()]


def test_not_even_rounding_depends_on_the_means_that_were_taken_before(folder):
    used, fresh = (circuit_claims.load(folder("gpt2"), device="cpu") for _ in range(2))
    site, mean = Site("resid_post", 2), Patch(mlp=[1], donor=DONORS[60:])
    for lab in (used, fresh):
        lab.engine().batch_tokens = 100
    used.read(["other words"], Patch(mlp=[1], donor=DONORS), mean, site=site)
    assert (used.read(PROMPTS, mean, site=site) == fresh.read(PROMPTS, mean, site=site)).all()
