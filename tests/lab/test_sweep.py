"""A sweep gives what the same requests give, one by one, and is as honest about what it did."""

import json
import math
from itertools import product

import numpy as np
import pytest
import torch

import circuit_claims
from circuit_claims import Circuit, ClaimsError, Edit, Lab, Patch, Request, Site, Steer, Tokens, Unavailable
from circuit_claims.engine.methods import sweep as sweeping
from circuit_claims.engine.methods import zeros
from circuit_claims.lab.replay import Replay

PROMPTS = ["one two", "one six", "a ten"]
DONORS = ["one ten", ["two one", "six one"], "b two"]
ANSWERS = [["a", " bc"], ["ab", "b"], [" a", "abc"]]
MANY = [*((1, index) for index in range(8)), *([(0, index), (2, index)] for index in range(8))]


@pytest.fixture(scope="module")
def lab(tiny_subject, tmp_path_factory):
    subject, file = tiny_subject("gemma2"), tmp_path_factory.mktemp("subject") / "tiny.toml"
    file.write_text(f"model = {json.dumps(subject.model)}\ntranscoders = {json.dumps(subject.transcoders)}")
    return circuit_claims.load(file)


def requests_of(grid):
    amount = "scale" if grid.scales else "value"
    for i, varied, position, size in product(
        range(3), grid.varied, grid.positions, grid.scales or grid.values
    ):
        listed = varied if isinstance(varied, tuple) and isinstance(varied[0], tuple) else [varied]
        fields = {"position": position}
        fields |= {"donor": grid.donors[i], "donor_position": grid.donor_position} if grid.donors else {}
        along = {"direct": grid.direct, "into": grid.into, "through_mlps": grid.through_mlps, amount: size}
        if grid.features:
            edit = Edit(features=listed, **fields, **{amount: size})
        elif grid.circuits:
            edit = Circuit(edges=varied, complement=grid.complement, **fields)
        elif grid.receivers:
            edit = Patch(heads=grid.heads, **fields, **along | {"into": listed})
        else:
            edit = Patch(**{grid.axis: listed}, **fields, **along)
        yield Request(prompt=grid.prompts[i], edits=[*grid.edits, edit], answers=grid.answers[i])


ALIGNED = [prompt[:-2] + "xy" for prompt in PROMPTS]
TO_LOGITS = [
    (Site("embed"), Site("mlp_in", 1)),
    (Site("mlp_out", 1), Site("logits")),
    (Site("z", 2), Site("logits")),
]


@pytest.mark.parametrize(
    ("edits", "axes"),
    [
        ([], {"features": [(0, 1), [(1, 2), (3, 4)], (3, 5)], "scales": [-2, 1], "positions": [-1, 2]}),
        ([Edit(features=[(1, 2), (2, 2)], scale=-2)], {"features": [(1, 2), (1, 3)], "values": [0, 4]}),
        ([], {"features": [(1, 2), (2, 3)], "donors": DONORS, "scales": np.array([0.5, 3])}),
        ([], {"features": MANY, "scales": [-2, 0], "positions": [-1, 0, 2]}),
        ([], {"features": MANY, "values": [0, 3]}),
        (
            [],
            {
                "features": MANY,
                "donors": DONORS,
                "scales": [0, 2],
                "positions": [-1, -2],
                "donor_position": 3,
            },
        ),
        ([], {"features": MANY, "positions": [slice(1, 3)]}),
        ([Edit(features=[(0, 1), (1, 2)], value=9)], {"features": MANY}),
        ([Steer(layer=0, toward=["a"], away=["b"])], {"heads": [(1, 0), [(2, 1), (3, 3)]]}),
        ([], {"heads": [(0, 0), (3, 1)], "donors": DONORS, "direct": True, "positions": [-1, 1]}),
        ([], {"resid": range(5), "donors": DONORS, "positions": [0, -2, slice(2, None)]}),
        ([Patch(heads=[(0, 1)], scale=1)], {"mlp": [0, 3], "scales": [0, 1]}),
        (
            [],
            {
                "sites": [Site("q", 1, 2), [Site("v", 0), Site("embed")], Site("pattern", 2, 1)],
                "donors": ALIGNED,
            },
        ),
        (
            [],
            {
                "heads": [(0, 1), (1, 2)],
                "into": [Site("k", 2, 1), Site("mlp_in", 3)],
                "positions": [-2, slice(None)],
            },
        ),
        (
            [],
            {
                "heads": [(0, 1), (1, 2)],
                "receivers": [Site("q", 3, 0), [Site("v", 2), Site("logits")]],
                "through_mlps": True,
            },
        ),
        ([Patch(mlp=[0], into=[Site("q", 2)], scale=2)], {"mlp": [0, 1], "into": [Site("q", 2, 1)]}),
        ([], {"circuits": [TO_LOGITS], "donors": ALIGNED, "complement": True}),
        ([], {"circuits": [TO_LOGITS, TO_LOGITS[1:]], "donors": ALIGNED}),
        ([Edit(features=[(0, 1)], value=9, position=1)], {"circuits": [TO_LOGITS], "donors": ALIGNED}),
    ],
)
def test_a_sweep_equals_its_requests(lab, monkeypatch, edits, axes):
    monkeypatch.setattr(zeros, "_MANY_FEATURES", 1)
    monkeypatch.setattr(sweeping, "_ROWS_LISTED", 14)
    monkeypatch.setattr(lab.engine(), "batch_tokens", 40)
    sweep = lab.sweep(PROMPTS, *edits, answers=ANSWERS, **axes)
    quick = lab.sweep(PROMPTS, *edits, answers=ANSWERS, logprobs=False, **axes)
    monkeypatch.undo()
    assert quick.logit_difference() == pytest.approx(sweep.logit_difference(), abs=1e-4)
    assert (quick.idle_edits == sweep.idle_edits).all()
    measured = [result.measurement for result in lab.measure(requests_of(sweep.grid))]
    expected = [math.log(p) for each in measured for p in each.answers.values()]
    assert sweep.logprobs.ravel() == pytest.approx(expected, abs=1e-4)
    assert sweep.top.ravel().tolist() == [each.top_tokens[0].id for each in measured]
    leads = [math.log(each.top_tokens[0].p / each.top_tokens[1].p) for each in measured]
    assert sweep.lead.ravel() == pytest.approx(leads, abs=1e-4)
    idle = sweep.idle_edits.reshape(len(measured), -1)
    assert [tuple(np.flatnonzero(row)) for row in idle] == [each.idle_edits for each in measured]
    assert not sweep.idle.all()


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({}, "one of sites, features"),
        ({"mlp": [1], "resid": [1]}, "one of sites, features"),
        ({"heads": [[]]}, "no list that is empty"),
        ({"heads": [(1, 9)]}, "no head 1.9"),
        ({"features": [(1, 2), (1, 99), (1, 3)]}, "from 0 to 23"),
        ({"mlp": [1], "values": [1]}, "values are for features"),
        ({"mlp": [1], "scales": []}, "either scales or values"),
        ({"mlp": [1], "scales": [math.nan]}, "finite"),
        ({"features": [(1, 2)], "direct": True}, "patched directly"),
        ({"mlp": [1], "donors": ["one"]}, "for each of 3 prompts"),
        ({"mlp": [1], "donors": ["one"] * 3, "positions": [1]}, "give a donor_position"),
        ({"mlp": [1], "answers": [["a"], ["a", "b"], ["a"]]}, "equally long"),
        ({"mlp": [2, 3], "into": [Site("q", 1, 0)]}, "runs backwards"),
        ({"mlp": [1], "into": [Site("z", 2, 0)]}, "cannot be an edge's receiver"),
        ({"mlp": [1], "into": [Site("q", 2)], "direct": True}, "only one of into"),
        ({"sites": [Site("q", 1)], "attention": "frozen"}, "would hide"),
        ({"circuits": [TO_LOGITS]}, "donors: give"),
        ({"mlp": [1], "answers": ["a", "b"], "metric": lambda logprobs: logprobs.exp()}, "numpy array"),
        (
            {"mlp": [1], "answers": ["a", "b"], "metric": lambda logprobs: logprobs.sum()},
            "one finite number for each",
        ),
        ({"mlp": [1], "answers": ["a"], "metric": [np.exp]}, "one for each of 3"),
        ({"mlp": [1], "answers": ["a"], "logprobs": False}, "give two answers"),
        (
            {"mlp": [1], "answers": ["a", "b"], "logprobs": False, "metric": np.exp},
            "leave out logprobs=False",
        ),
        (
            {"features": [[(1, 0), (1, 1)]], "values": [3e38], "answers": ["a", "b"], "logprobs": False},
            "NaN or infinity",
        ),
        ({"mlp": [1], "answers": "abc"}, "write a list"),
        ({"features": [[(1, 0), (1, 1)]], "values": [1, 3e38]}, "NaN or infinity"),
    ],
)
def test_a_bad_sweep_is_refused(lab, asked, message):
    with pytest.raises(ClaimsError, match=message):
        lab.sweep(PROMPTS, **asked)


def test_a_prompts_zero_runs_are_run_once(lab, monkeypatch):
    monkeypatch.setattr(zeros, "_MANY_FEATURES", 1)
    sizes, run = [], lab.engine().batch
    monkeypatch.setattr(
        lab.engine(),
        "batch",
        lambda runs, depth=None: sizes.append(0 if depth else len(runs)) or run(runs, depth),
    )
    sweep = lab.sweep(PROMPTS, features=MANY, scales=[-3, 3])
    assert sum(sizes) == (~sweep.idle).sum() + len(PROMPTS) < sweep.idle.size - 10


def test_a_feature_that_wakes_lends_its_effect_to_no_other(lab, monkeypatch):
    """As if rounding had put every feature under its threshold when they were first read."""
    monkeypatch.setattr(zeros, "_MANY_FEATURES", 1)
    monkeypatch.setattr(
        zeros, "_are_zero", lambda _, some, __, firsts: np.ones((len(some), len(firsts)), bool)
    )
    sweep = lab.sweep(PROMPTS[:1], features=[[(1, index) for index in range(24)], *MANY], answers=["a"])
    assert sweep.idle.all()
    assert np.exp(sweep.logprobs) == pytest.approx(
        lab.run(PROMPTS[0], answers=["a"]).probability("a"), rel=1e-4
    )


def test_a_tie_shows(lab, monkeypatch):
    network = lab.engine().network
    monkeypatch.setattr(
        network, "logits", lambda resid, logits=network.logits: torch.zeros_like(logits(resid))
    )
    sweep = lab.sweep(["a tie"], mlp=[0, 1])
    assert sweep.tied.all()
    assert not sweep.top.any()


def test_a_table_has_a_row_for_each_run(lab):
    pytest.importorskip("pandas")
    sweep = lab.sweep(PROMPTS, heads=[(0, 1), (2, 3)], scales=[0, 1], positions=[-1, 2], answers=ANSWERS)
    table = sweep.to_pandas()
    row = table.iloc[np.ravel_multi_index((2, 1, 0, 1), sweep.top.shape)]
    assert list(row[["prompt", "heads", "position", "scale", "answer_1", "idle"]]) == [
        "a ten",
        (2, 3),
        -1,
        1,
        "abc",
        True,
    ]
    assert row["logprob_0"] - row["logprob_1"] == sweep.logit_difference()[2, 1, 0, 1]
    assert table["top"].notna().all()


def test_a_sender_reaches_only_the_receivers_after_it(lab):
    into = [Site("q", 1, 0), Site("q", 3, 0)]
    sweep = lab.sweep(PROMPTS, mlp=[2, 3], into=into, answers=["a"])
    assert sweep.idle[:, 1].all()
    assert not sweep.idle[:, 0].any()
    alone = lab.sweep(PROMPTS, mlp=[2], into=into[1:], answers=["a"])
    assert sweep.logprobs[:, :1] == pytest.approx(alone.logprobs, abs=1e-5)


def test_a_metric_for_all_prompts_or_for_each(lab):
    asked = {"mlp": [0, 1], "scales": [0, 2], "answers": ["a", "b"]}
    sweep = lab.sweep(PROMPTS, **asked, metric=lambda logprobs: np.exp(logprobs).sum(1))
    assert sweep.metric == pytest.approx(np.exp(sweep.logprobs).sum(-1))
    assert "The metric" in repr(sweep)
    each = lab.sweep(PROMPTS, **asked, metric=[lambda logprobs, i=i: logprobs[:, i % 2] for i in range(3)])
    assert [each.metric[i].tolist() for i in range(3)] == [
        sweep.logprobs[i, ..., i % 2].tolist() for i in range(3)
    ]
    assert lab.sweep(PROMPTS, **asked).metric == pytest.approx(sweep.logit_difference(), abs=1e-6)


def test_without_logprobs_no_other_logit_is_computed_or_given(lab):
    def refuse(*_):
        raise AssertionError("it computed every logit")

    with lab.engine().network.model.get_output_embeddings().register_forward_pre_hook(refuse):
        sweep = lab.sweep(PROMPTS, mlp=[1, 2], answers=[Tokens([70]), Tokens([71])], logprobs=False)
    assert sweep.metric == pytest.approx(sweep.logit_difference(), abs=1e-6)
    assert "The logit difference" in str(sweep)
    assert sweep.to_pandas()["logit_difference"].tolist() == sweep.logit_difference().ravel().tolist()
    for name in ("logprobs", "top", "lead", "tied"):
        with pytest.raises(ClaimsError, match="leave out logprobs=False"):
            getattr(sweep, name)


@pytest.mark.parametrize("recorded", [True, False])
def test_logit_differences_are_replayed_from_either_kind_of_sweep(lab, recorded):
    setup, asked = (lab.study, lab.subject, lab.options, lab.engines), {"mlp": [1, 2], "answers": ANSWERS}
    expected = (live := Lab(*setup)).sweep(PROMPTS, logprobs=recorded, **asked).logit_difference()
    replay = Lab(*setup, Replay([], live.derived))
    assert (replay.sweep(PROMPTS, logprobs=False, **asked).logit_difference() == expected).all()
    with pytest.raises(Unavailable):
        replay.sweep(PROMPTS, logprobs=False, scales=[2], **asked)
