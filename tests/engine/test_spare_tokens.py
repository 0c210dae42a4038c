"""Clean tokens that only edits read stop early, which must change no result."""

import pytest

from circuit_claims import Patch, Request, Site, Steer, Watch
from circuit_claims.engine.fast import FastEngine
from circuit_claims.engine.plan.layout import Plan
from circuit_claims.spec.sites import KINDS
from circuit_claims.spec.subject import Subject
from tests.kit import tiny

EDITS = [
    Steer(layer=0, vector=[1.0] * tiny.WIDTH, lasting=True),
    Patch(heads=[(1, 1)], scale=0, position=slice(None)),
    Patch(mlp=[0], donor="some test"),
    Patch(resid=[1], donor="some test", scale=2, lasting=True),
    Patch(mlp=[0], donor="some test", into=[Site("q", 1), Site("mlp_in", 3)], through_mlps=True),
    Patch(resid=range(tiny.LAYERS), project_out=[1.0] * tiny.WIDTH, position=slice(None), lasting=True),
    Patch(heads=[(0, 1), (2, 0), (3, 1)], scale=0, position=slice(None), lasting=True),
    Patch(mlp=range(tiny.LAYERS), value=0.5),
    Patch(sites=[Site("pattern", 0, 1), Site("pattern", 3, 0)], scale=0),
    Patch(heads=[(0, 1), (3, 1)], donor=[f"donor {number}" for number in range(100, 160)]),
]


@pytest.mark.parametrize("kind", ["gemma2", "gpt_neox"])
@pytest.mark.parametrize("edit", EDITS)
def test_results_are_those_of_running_every_layer(tmp_path, monkeypatch, kind, edit):
    engine = FastEngine(Subject(name=kind, model=str(tiny.save_model(tmp_path, kind))))
    sites = [Site(kind, layer) for kind in KINDS if KINDS[kind].has_layer for layer in range(tiny.LAYERS)]
    sites = [site for site in sites if site.kind not in engine.checkpoint.anatomy.layers[0].lacks]
    watch = [Watch(name=str(site), sites=[site], position=slice(None)) for site in sites]
    watch.append(Watch(name="neurons", features=[(layer, 1) for layer in range(tiny.LAYERS)]))
    requests = [
        Request(prompt="some text", edits=[edit], answers=["a b"], watch=watch),
        Request(prompt="other one", edits=[edit], answers=["a b"]),
        Request(prompt="oth", answers=["er o"]),  # whose answer goes on along the last prompt's clean tokens
    ]
    assert any(engine.batch(engine.with_means(engine.resolve(requests))).plan.tree.spare)
    stopped = engine.measure(requests)
    monkeypatch.setattr(Plan, "spare_clean_nodes", lambda _: None)
    for ours, whole in zip(stopped, engine.measure(requests), strict=True):
        assert (ours.prediction, ours.idle_edits) == (whole.prediction, whole.idle_edits)
        assert ours.margins == pytest.approx(whole.margins, abs=1e-4)
        assert ours.answers == pytest.approx(whole.answers, rel=1e-3, abs=0)
        for name, values in (ours.activations | ours.patterns).items():
            assert values == pytest.approx((whole.activations | whole.patterns)[name], abs=1e-4), name
