"""Clean tokens that come back are taken from a cache, which must change no result."""

from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import circuit_claims
from circuit_claims import Patch, Request, Site, Steer, Watch
from circuit_claims.engine import fast
from circuit_claims.engine.fast import FastEngine
from circuit_claims.engine.plan.layout import Plan
from circuit_claims.engine.prefixes.cache import PrefixCache
from tests.engine.test_families import families, neurons  # noqa: F401
from tests.kit import tiny
from tests.kit.any_request import any_request
from tests.kit.requests import gap

PROMPT, DONOR, ALL = "some long text", "same long test", slice(None)
LATE = Patch(mlp=[2], donor=DONOR)


def assert_the_same_as_afresh(engine, batches):
    """Each batch runs on whatever those before it left in the cache, three times over."""
    expected = []
    for requests in batches:
        engine.forget_prefixes()
        expected.append(engine.measure(requests))
    for requests, afresh in 3 * list(zip(batches, expected, strict=True)):
        found = engine.measure(requests)
        assert [each.idle_edits for each in found] == [each.idle_edits for each in afresh]
        assert max(map(gap, found, afresh, strict=True)) < 1e-3


@pytest.fixture(scope="module", params=["gemma2", "qwen3-topk", "gemma2-cross-layer"])
def engine(request, tiny_subject):
    return FastEngine(tiny_subject(request.param), "cpu")


@settings(max_examples=5, phases=[Phase.generate])
@given(data=st.data())
def test_any_edits_give_the_same_as_afresh(engine, data):
    @st.composite
    def request(draw):
        """With few edits and watches, which leave some layers and tokens unread."""
        drawn = draw(any_request(engine.checkpoint.anatomy))
        edits, watch = drawn.edits[: draw(st.integers(1, 2))], drawn.watch[draw(st.integers(3, 4)) :]
        return drawn.model_copy(update={"edits": edits, "watch": watch})

    batch = st.lists(request(), min_size=1, max_size=2)
    assert_the_same_as_afresh(engine, data.draw(st.lists(batch, min_size=3, max_size=3)))


@families()
def test_every_family_gives_the_same_as_afresh(neurons, family):  # noqa: F811
    steer = Steer(layer=1, vector=[1.0] * tiny.WIDTH, lasting=True)
    edits = [[Patch(resid=[1], donor=DONOR, position=ALL)], [LATE], [steer], []]
    batches = [[Request(prompt=PROMPT, edits=each, answers=["a b"])] for each in edits]
    assert_the_same_as_afresh(neurons(family), batches)


def test_patterns_and_frozen_attention_read_cached_keys(engine):
    watch = [Watch(name="pattern", sites=[Site("pattern", 2)])]
    edits = [
        Patch(sites=[Site("pattern", 3, 1)], donor=DONOR),
        Patch(
            mlp=[1],
            donor=DONOR,
            into=[Site("v", 3), Site("logits")],
            through_mlps=True,
            position=slice(-3, None),
        ),
    ]
    batches = [
        [Request(prompt=PROMPT, edits=[edit], watch=watch, attention=attention, answers=["a b"])]
        for edit, attention in [
            (edits[0], "free"),
            (edits[1], "free"),
            (edits[1], "frozen"),
            (LATE, "frozen"),
        ]
    ]
    assert_the_same_as_afresh(engine, batches)


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    folder = cache(lambda: tiny.save_model(tmp_path_factory.mktemp("gpt2"), "gpt2"))
    return lambda: circuit_claims.load(folder(), device="cpu")


def rows_run(engine, job):
    """What the job gives, and how many rows went through each layer."""
    rows = np.zeros(tiny.LAYERS, int)

    def count(block, inputs, _):
        rows[engine.network.blocks.index(block)] += inputs[0].shape[1]

    hooks = [block.register_forward_hook(count) for block in engine.network.blocks]
    found = job()
    for hook in hooks:
        hook.remove()
    return found, rows


JOBS = {
    "run": lambda lab, edit: lab.run(PROMPT, edit, answers=["a b"]).logprob("a b"),
    "sweep": lambda lab, edit: lab.sweep([PROMPT], edit, heads=[(3, 1)], answers=["a b", "c"]).metric,
    "read": lambda lab, edit: lab.read([PROMPT], edit, site=Site("resid_post", 2)),
    "lens": lambda lab, edit: lab.lens(PROMPT, edit, sites=[Site("resid_post", 3)], answers=["a"]).logprobs,
    "loss": lambda lab, edit: lab.loss(PROMPT, edit),
}


@pytest.mark.parametrize("job", JOBS)
def test_a_loop_skips_the_layers_before_its_edit(load, job):
    lab, fresh = load(), load()
    for scale in (1, 1.001, 1.002):
        edit = Patch(mlp=[2], donor=DONOR, scale=scale, position=-2)
        found, rows = rows_run(lab.engine(), lambda edit=edit: JOBS[job](lab, edit))
    expected, all_rows = rows_run(fresh.engine(), lambda: JOBS[job](fresh, edit))
    np.testing.assert_allclose(found, expected, atol=1e-4)
    assert rows[:2].sum() == 0 < all_rows[:2].sum()
    assert 0 < rows[2] < all_rows[2] or job == "loss"  # which reads every token


def test_reading_one_layer_after_another_runs_each_about_twice(load):
    lab, sites = load(), [Site("resid_post", layer) for layer in range(tiny.LAYERS)]
    found, rows = rows_run(lab.engine(), lambda: [lab.read([PROMPT], site=site) for site in sites])
    np.testing.assert_allclose(np.stack(found, 1), load().read([PROMPT], site=sites), atol=1e-4)
    assert rows.max() <= 3 * len(lab.tokens(PROMPT))


def test_a_cache_that_is_too_small_changes_nothing(engine, monkeypatch):
    monkeypatch.setattr(fast, "capacity", lambda *_: len(PROMPT) + 4)
    prompts = [PROMPT, PROMPT[:6], PROMPT * 2, PROMPT[:6], PROMPT[:6]]
    assert_the_same_as_afresh(engine, [[Request(prompt=each, answers=["a b c d"])] for each in prompts])
    engine.forget_prefixes()


def test_a_pass_that_fails_leaves_nothing_in_the_cache(load):
    def interrupt(*_):
        raise KeyboardInterrupt

    engine, requests = load().engine(), [Request(prompt=PROMPT, edits=[LATE])]
    [expected] = engine.measure(requests)
    with engine.network.blocks[2].register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        engine.measure(requests)
    assert max(gap(*engine.measure(requests), expected) for _ in range(2)) < 1e-3


def test_the_comparison_catches_a_cache_that_is_wrong(load, monkeypatch):
    get = PrefixCache.get
    monkeypatch.setattr(PrefixCache, "get", lambda *given: torch.roll(get(*given), 1, 0))
    with pytest.raises(AssertionError):
        assert_the_same_as_afresh(load().engine(), [[Request(prompt=PROMPT, edits=[LATE])]])


def test_reading_a_token_that_did_not_run_is_an_error(load, monkeypatch):
    def all_but_the_donors(plan):
        return plan.tree.relatives(np.array(plan.tree.original)[plan.ends])[1]

    monkeypatch.setattr(Plan, "clean_read", all_but_the_donors)
    with pytest.raises(IndexError):
        assert_the_same_as_afresh(load().engine(), [[Request(prompt=PROMPT, edits=[LATE])]])


def test_a_record_does_not_depend_on_what_ran_before(load):
    lab = load()
    lab.is_recorded = True
    counts = [
        rows_run(lab.engine(), lambda scale=scale: lab.run(PROMPT, Patch(mlp=[2], scale=scale)))[1][0]
        for scale in (0.1, 0.2, 0.3)
    ]
    assert min(counts) >= len(lab.tokens(PROMPT))


def test_a_prompt_that_fits_runs_though_the_cache_does_not(load, monkeypatch):
    def no_room(*_):
        raise MemoryError

    monkeypatch.setattr(PrefixCache, "put", no_room)
    assert_the_same_as_afresh(load().engine(), [[Request(prompt=PROMPT, edits=[LATE])]])
