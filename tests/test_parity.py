"""The fast engine against circuit-tracer, on tiny random checkpoints; and proof that this test can fail."""

import math
from functools import cache

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from circuit_claims import Edit, Request, Watch
from circuit_claims.engine import batch, network, tree
from circuit_claims.engine.fast import FastEngine
from circuit_claims.engine.reference import ReferenceEngine
from tests.kit import tiny
from tests.kit.requests import EVERY_FEATURE, gap, requests

TOLERANCE = 1e-4


@pytest.fixture(scope="module")
def engines(tiny_subject):
    return cache(lambda setup: (FastEngine(tiny_subject(setup)), ReferenceEngine(tiny_subject(setup))))


def largest_gap(engines, batch):
    fast, reference = (engine.measure(batch) for engine in engines)
    return max(gap(a, b) for a, b in zip(fast, reference, strict=True))


@pytest.mark.parametrize("setup", tiny.SETUPS)
def test_engine_equals_circuit_tracer(engines, setup):
    @settings(max_examples=12 if setup in ("gemma2", "llama") else 4)
    @given(st.lists(requests(), min_size=1, max_size=2))
    def agree(batch):
        assert largest_gap(engines(setup), batch) < TOLERANCE

    agree()
    assert largest_gap(engines(setup), [CHAINED]) < TOLERANCE


# An early edit, and a later one whose features it has already moved, with an answer to continue.
CHAINED = Request(
    prompt="one two three",
    edits=[
        Edit(features=[(0, 1), (0, 2), (0, 3)], position=slice(3, None), value=4),
        Edit(features=[(2, i) for i in range(8)], scale=-2, donor="four five"),
    ],
    answers=["ab"],
    watch=[Watch(name="all", features=EVERY_FEATURE, position=slice(None))],
)


def gain_before_the_hook(patch):
    patch.setattr(network.Hooks, "__missing__", lambda hooks, _: hooks["mlp.hook_in"])


def attention_cap_dropped(patch):
    attend = tree.Round.attend
    patch.setattr(tree.Round, "attend", lambda *a: attend(*a[:6], None, a[7]))


def sliding_window_dropped(patch):
    attend = tree.Round.attend
    patch.setattr(tree.Round, "attend", lambda *a: attend(*a[:7], None))


def logit_cap_dropped(patch):
    patch.setattr(network.Network, "logits", lambda self, x: self.model.lm_head(self.decoder.norm(x)))


def attention_thawed(patch):
    edited = tree.Tree.edited
    patch.setattr(tree.Tree, "edited", lambda *a: edited(*a[:4], False))


def stale_activation(patch):
    """Reads `current` from the clean pass."""
    edit = batch.Batch._edit

    def stale(self, layer, work, hooks):
        hook, row = self.engine.dictionary.input_hook, self.tree.layers[layer].row
        edit(self, layer, work, {hook: hooks[hook]})
        if work.sets:
            self._writes.pop()
            clean = hooks[hook][row[self._round.twins[: len(hooks[hook])]]]
            edit(self, layer, batch._Work(work.columns, work.sets), {hook: clean})

    patch.setattr(batch.Batch, "_edit", stale)


def written_before_the_norm(patch):
    run = network.Network.run
    patch.setattr(
        network.Network, "run", lambda self, r, tap, _, joins: run(self, r, tap, "mlp.hook_out", joins)
    )


@pytest.mark.parametrize(
    "trap",
    [
        gain_before_the_hook,
        attention_cap_dropped,
        sliding_window_dropped,
        logit_cap_dropped,
        attention_thawed,
        stale_activation,
        written_before_the_norm,
    ],
)
def test_parity_catches_each_trap(engines, monkeypatch, trap):
    trap(monkeypatch)
    assert largest_gap(engines("gemma2"), [CHAINED]) > 100 * TOLERANCE


@pytest.mark.parametrize("setup", ["gemma2", "llama-skip", "gemma2-npz", "gemma3", "gemma2-cross-layer"])
def test_files_are_read_as_circuit_tracers_own_loaders_read_them(engines, setup):
    from circuit_tracer.transcoder import single_layer_transcoder as loaders
    from circuit_tracer.transcoder.cross_layer_transcoder import load_clt

    dictionary = engines(setup)[0].dictionary
    torch.manual_seed(0)
    x, cpu = torch.randn(tiny.LAYERS, 5, tiny.WIDTH), {"device": torch.device("cpu"), "dtype": torch.float32}
    path = dictionary.files.path(2)
    if dictionary.files.cross_layer:
        expected = load_clt(str(path.parent), **cpu)(x)[2]
    else:
        by_layout = {
            "npz": loaders.load_gemma_scope_transcoder,
            "google": loaders.load_gemma_scope_2_transcoder,
        }
        expected = by_layout.get(tiny.SETUPS[setup][2], loaders.load_relu_transcoder)(str(path), 2, **cpu)(
            x[2]
        )
    assert torch.allclose(dictionary.reconstruct(2, dict(enumerate(x))), expected, atol=TOLERANCE)


def test_a_gap_of_nan_is_no_agreement(engines):
    [measured] = engines("llama")[0].measure([CHAINED])
    assert gap(measured, measured.model_copy(update={"margins": {"ab": math.nan}})) == math.inf
