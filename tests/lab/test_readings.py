"""`read`, `lens`, `loss`, `attribute` and `lab.model`: their shapes, their refusals, and their way through a record."""

import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch

import circuit_claims
from circuit_claims import ClaimsError, Edit, Patch, Site, Tokens, Watch
from tests.kit import tiny
from tests.kit.labs import lab_of
from tests.kit.plain import plain

PROMPTS, DONORS = ["one two", "six ten", "one ten"], ["ten two", "two ten", "one one"]
ZERO = Patch(heads=[(1, 2)], scale=0, position=slice(None))


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    return circuit_claims.load(tiny.save_model(tmp_path_factory.mktemp("gpt2"), "gpt2"))


@pytest.mark.parametrize(
    ("asked", "shape"),
    [
        ({"site": Site("mlp_post", 1)}, (3, 48)),
        ({"site": Site("q", 1)}, (3, 4, 8)),
        ({"site": [Site("z", 0, 1), Site("v", 2, 0)], "position": [1, -1]}, (3, 2, 2, 8)),
        ({"site": Site("pattern", 1), "position": slice(None)}, (3, 8, 4, 8)),
    ],
)
def test_an_axis_is_there_only_if_several_were_asked_for(lab, asked, shape):
    assert lab.read(PROMPTS, **asked).shape == shape


def test_a_notebook_keeps_no_activations_and_they_are_the_users_to_change(lab, monkeypatch):
    monkeypatch.setattr(
        lab.engine(), "batch_tokens", 100
    )  # tracemalloc sees only the array that joins batches

    def read():
        return lab.read(PROMPTS * 100, site=Site("mlp_post", 1), position=slice(None))

    expected = read().copy()
    read()[:] = 0
    tracemalloc.start()
    assert np.array_equal(read(), expected)
    lab.read(DONORS * 100, site=Site("mlp_post", 1), position=slice(None))
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept < expected.nbytes / 2


def test_small_batches_give_the_same_readings(lab, monkeypatch):
    sites, prompts = (
        {"q": Site("q", 2), "stream": [Site("embed"), Site("resid_post", 3)]},
        [*PROMPTS, "a longer one"],
    )

    def every(lab):
        return [
            *lab.read(prompts, ZERO, site=sites, position=[0, -1]).values(),
            lab.lens(prompts, ZERO, answers=["a", "b"]).logprobs,
            np.concatenate(lab.loss(prompts, ZERO)),
            lab.attribute(PROMPTS, ZERO, donors=[DONORS, *DONORS[1:]], answers=["a", "bc"], steps=2).scores,
        ]

    together = every(lab.scratch())
    monkeypatch.setattr(lab.engine(), "batch_tokens", 12)
    for apart, expected in zip(every(lab.scratch()), together, strict=True):
        assert apart == pytest.approx(expected, abs=1e-4)
    assert lab.read(prompts, ZERO, site=sites["q"], position=[0, -1]) == pytest.approx(together[0], abs=1e-5)


def test_the_lens_after_the_last_layer_is_the_models_prediction(lab):
    assert lab.lens(PROMPTS[0], answers=["a"]).logprobs[-1, 0] == pytest.approx(
        lab.run(PROMPTS[0], answers=["a"]).logprob("a"), abs=1e-5
    )


def test_a_diagonal_is_that_of_the_pattern(lab):
    watch = Watch(name="back", heads=[(1, 2)], position=slice(None), back=2)
    [pattern] = lab.read(PROMPTS[:1], site=Site("pattern", 1, 2), position=slice(None))
    assert lab.run(PROMPTS[0], watch=[watch]).attention("back") == pytest.approx(
        pattern.diagonal(-2), abs=1e-6
    )


def test_attribution_follows_its_metric_and_estimates_a_real_patch(lab):
    """The gradient is exact only for a small change, so the donor is nearly the prompt."""
    asked = {"donors": [[PROMPTS[0]] * 199 + [DONORS[0]]], "answers": ["a", "b"], "steps": 1}
    found = lab.attribute(PROMPTS[:1], **asked)
    doubled = lab.attribute(
        PROMPTS[:1], **asked, metric=lambda logprobs: 2 * (logprobs[:, 0] - logprobs[:, 1])
    )
    assert doubled.scores == pytest.approx(2 * found.scores, abs=1e-6)
    for sender, receiver in found.top(3):
        patch = Patch(sites=[sender], into=[receiver], donor=asked["donors"][0], position=slice(None))
        clean, patched = (
            lab.run(PROMPTS[0], *e, answers=["a", "b"]).logit_difference("a", "b") for e in ([], [patch])
        )
        assert found.scores[found.edges.index((sender, receiver))] == pytest.approx(clean - patched, rel=0.05)


def test_the_model_is_as_transformers_loads_it(lab):
    theirs, tokens = plain(lab.engine()), torch.tensor([[5, 6, 7]])
    assert torch.equal(
        lab.model.transformer.h[1].attn.c_attn.weight, theirs.transformer.h[1].attn.c_attn.weight
    )
    assert torch.allclose(lab.model(tokens).logits, theirs(tokens).logits, atol=1e-5)


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda lab: lab.read([], site=Site("embed")), "at least 1"),
        (lambda lab: lab.read(["a", "bc"], site=Site("embed"), position=slice(None)), "2 to 3 tokens"),
        (lambda lab: lab.read(["a", "bc"], site=Site("pattern", 0)), "2 to 3 tokens"),
        (lambda lab: lab.read(["a"], site=[Site("embed"), Site("mlp_post", 0)]), "differ in"),
        (lambda lab: lab.lens("a", sites=[Site("q", 0)]), "not in the residual stream"),
        (lambda lab: lab.lens("a", answers=["bc"]), r"for its first, ask for Tokens\("),
        (lambda lab: lab.loss([Tokens([5])]), "none is predicted"),
        (lambda lab: lab.loss(["abc"], Patch(mlp=[1], scale=0)), r"give it position=slice\(None\)"),
        (lambda lab: lab.attribute(["abc"], donors=["ab"], answers=["a"]), "token for token"),
        (lambda lab: lab.attribute(["abc"], donors=[], answers=["a"]), "for each of 1 prompts"),
        (lambda lab: lab.attribute(["ab"], donors=["ba"], answers=["a", "b", "c"]), "give a function"),
        (lambda lab: lab.attribute(["ab"], donors=["ba"], answers=["a"]).top(-1), "from 0 to"),
    ],
)
def test_a_bad_reading_is_refused(lab, ask, message):
    with pytest.raises(ClaimsError, match=message):
        ask(lab)


def test_each_prints_as_a_table_in_which_text_stays_text(lab):
    prompt = "<b>x</b>"
    shown = {
        "resid_post 3": lab.lens(prompt, ZERO, answers=["a"]),
        "A mean loss": lab.loss([prompt], ZERO),
        "sender": lab.attribute([prompt], donors=["<b>y</b>"], answers=["a"]),
    }
    for words, each in shown.items():
        assert words in repr(each)
        assert "<table>" in each._repr_html_()
        assert "<b>" not in each._repr_html_()


CLAIMS = """
import numpy as np, pytest
from circuit_claims import *

pytestmark = pytest.mark.claim(subject="tiny.toml")
P, D, A = ["one two", Tokens([5, 6, 7])], ["ten two", Tokens([8, 6, 7])], ["a", Tokens([9])]
WAYS = {
    "read": lambda lab, e: lab.read(P, e, site=Site("z", 3)),
    "lens": lambda lab, e: lab.lens(P, e, answers=A).logprobs,
    "loss": lambda lab, e: np.concatenate(lab.loss(P, e)),
    "generate": lambda lab, e: [ord(c) for text in lab.generate(P, e, tokens=3) for c in text],
    "attribute": lambda lab, e: lab.attribute(P, e, donors=D, answers=A, metric=lambda x: np.exp(x).sum(1)).scores,
    "once": lambda lab, e: lab.derive(f"d{e.scale}", lambda: shared(lab, e)) + shared(lab, e),
    "run": lambda lab, e: lab.run(P[1], e, answers=A).logprob(A[1]),
}

def shared(lab, edit):
    return lab.once(edit, lambda: lab.read(P, edit, site=Site("v", 3)))

@pytest.mark.claim("acts", each=lambda study: WAYS)
def test_acts(lab, case, check):
    found = WAYS[case](lab, Patch(mlp=[0], scale=-2, into=[Site("v", 1)], position=slice(None)))
    check(Outcome(True, "any").showing(total=float(np.abs(found).sum())))

@pytest.mark.claim("idle", each=lambda study: WAYS)
def test_idle(lab, case, check):
    WAYS[case](lab, Patch(mlp=[0], position=slice(None)))
    check(Outcome(True, "any"))

@pytest.mark.claim("weights")
def test_weights(lab, check):
    def search():
        lab.read(["unrecorded"], site=Site("logits"))
        return lab.model.transformer.wte.weight.norm().item() + lab.scratch().run("unrecorded").measurement.lead

    check(exceeds(lab.derive("search", search), 0, "any"))
"""


def test_every_reading_is_recorded_replayed_and_known_to_be_idle(lab, run_pytest):
    Path("tiny.toml").write_text(f"model = {json.dumps(lab.subject.model)}")
    Path("test_mine.py").write_text(CLAIMS)
    live = run_pytest("test_mine.py")
    assert live.verdicts() == {"acts": "holds", "idle": "not-tested", "weights": "holds"}
    assert all("no edit was made" in case.why for case in live.cases("idle").values())
    totals, text = (
        {id: case.details for id, case in live.cases("acts").items()},
        Path("out/record.json").read_text(),
    )
    assert "unrecorded" not in json.dumps(live.record.runs[0].derived)
    Path("first.json").write_text(text)
    replay = run_pytest("test_mine.py", "--claims-subject=first.json")
    assert replay.record.runs[0].replayed
    assert {id: case.details for id, case in replay.cases("acts").items()} == totals

    stored = json.loads(text)
    for name, reading in stored["runs"][0]["derived"].items():
        if name.startswith("loss"):
            reading["arrays"]["losses"]["base64"] = "AAAA"
    Path("damaged.json").write_text(json.dumps(stored))
    assert "the record's loss" in run_pytest("test_mine.py", "--claims-subject=damaged.json").text


def test_the_weights_are_refused_where_a_replay_would_need_them(lab, run_pytest):
    Path("tiny.toml").write_text(f"model = {json.dumps(lab.subject.model)}")
    Path("test_mine.py").write_text(CLAIMS.replace('lab.derive("search", search)', "search()"))
    assert "use it inside lab.derive" in run_pytest("test_mine.py", "-k", "weights").text


def test_a_sweep_gives_each_runs_mean_loss(lab):
    texts, heads = [*PROMPTS, "a longer one"], [(1, 2), (3, 0)]
    swept = lab.sweep(texts, heads=heads, positions=[slice(None), 3], loss=True)
    for (_, head, position), found in np.ndenumerate(swept.loss[:1, :, :, 0]):
        edit = Patch(heads=[heads[head]], scale=0, position=[slice(None), 3][position])
        expected = [each.mean() for each in lab.loss(texts, edit)]
        assert swept.loss[:, head, position, 0] == pytest.approx(expected, abs=1e-5)
        assert found != pytest.approx(lab.loss(texts)[0].mean(), abs=1e-4)
    assert "The loss in nats" in str(swept)
    with pytest.raises(ClaimsError, match="ask for it with loss=True"):
        _ = lab.sweep(texts, heads=heads).loss
    with pytest.raises(ClaimsError, match="after which nothing is predicted"):
        lab.sweep(texts, heads=heads, positions=[-1], loss=True)


@pytest.mark.parametrize("setup", ["llama", "qwen3-topk"])
def test_what_other_work_has_kept_can_take_a_gradient(tiny_subject, setup):
    lab, fresh = lab_of(tiny_subject(setup)), lab_of(tiny_subject(setup))
    edit = Edit(features=lab.supernode("all"), value=3)
    lab.run(PROMPTS[0], edit)
    lab.run(PROMPTS[0], Patch(heads=[(0, 1)], scale=0, into=[Site("q", 2, 1)]))
    scores = [each.attribute(PROMPTS, edit, donors=DONORS, answers=["a"]).scores for each in (lab, fresh)]
    np.testing.assert_array_equal(*scores)
    inputs = torch.ones(1, 2, tiny.WIDTH, device=lab.model.device, requires_grad=True)
    assert torch.autograd.grad(lab.model(inputs_embeds=inputs).logits.sum(), inputs)[0].any()
