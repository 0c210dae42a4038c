"""Patches and their kin as a user meets them: refusals, idle edits, records, snapshots and failures."""

import math
from pathlib import Path

import pytest

import circuit_claims
from circuit_claims import ClaimsError, Edit, Patch, Request, Site, Steer, Watch
from circuit_claims.engine.fast import FastEngine
from circuit_claims.engine.reference.engine import ReferenceEngine
from circuit_claims.errors import Unsupported
from circuit_claims.files import explained
from circuit_claims.lab import drift
from circuit_claims.lab.result import describe_edit
from circuit_claims.spec.request import Measurement
from tests.kit import tiny
from tests.kit.requests import gap, needs_circuit_tracer

PROMPT, DONOR = "one two", "one six"
HEAD, VECTOR = [(1, 2)], [0.5] * tiny.WIDTH
LOOK = Watch(name="look", heads=[(1, 2), (3, 0)], to="one")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("model"), "gpt2")


@pytest.fixture(scope="module")
def lab(folder):
    return circuit_claims.load(folder)


@pytest.mark.parametrize(
    ("part", "fields", "message"),
    [
        (Patch, {}, "one of sites, heads, resid or mlp"),
        (Patch, {"heads": HEAD, "mlp": [1]}, "one of sites, heads, resid or mlp"),
        (Patch, {"heads": HEAD, "donor": []}, "donors is empty"),
        (Edit, {"features": [(1, 2)], "scale": 1, "donor": []}, "donors is empty"),
        (Edit, {"features": [(1, 2)], "value": 1, "add": 1}, "either a value or a scale"),
        (Edit, {"features": [(1, 2)], "add": 1, "donor": DONOR}, "a donor needs a scale"),
        (Edit, {"features": [(1, 3, 2), (1, 2)], "add": 1}, "every feature as"),
        (Edit, {"features": [(1, 2), (1, 3, 2)], "add": 1}, "every feature as"),
        (Edit, {"features": [(1, 3, 2)], "add": 1, "position": 2}, "either a position, or"),
        (Steer, {"layer": 1, "toward": ["a"]}, "both toward and away"),
        (Steer, {"layer": 1, "toward": ["a"], "away": ["b"], "vector": VECTOR}, "either a vector"),
        (Watch, {"name": "w"}, "either features, or sites, or heads"),
        (Watch, {"name": "w", "heads": HEAD}, "either features, or sites, or heads"),
        (Watch, {"name": "w", "features": HEAD, "to": 1}, "are for heads' attention"),
    ],
)
def test_an_edit_that_makes_no_sense_is_refused(part, fields, message):
    with pytest.raises(ClaimsError, match=message), explained("request"):
        part(**fields)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (Patch(heads=[(1, 4)]), "no head 1.4: that layer's are 0 to 3"),
        (Patch(mlp=[4]), "no layer 4: use 0 to 3"),
        (Patch(resid=[5]), "no layer 5: use 0 to 4"),
        (Steer(layer=1, vector=[1, 2]), "has 2 numbers.*needs 32"),
        (Patch(heads=HEAD, donor="longer one", position=2), "11 tokens.*has 8.*give a donor_position"),
        (Patch(heads=HEAD, donor=[DONOR, "ab"], position=-2), "'ab' has 3 tokens"),
        (Edit(features=HEAD, scale=1, donor=["ab"], position=1), "'ab' has 3 tokens"),
        (Patch(heads=HEAD, donor=[DONOR, "ab"], donor_position=slice(1, None)), "have no mean"),
        (Patch(heads=HEAD, position="o"), "occurs more than once"),
        (Patch(heads=HEAD, position=""), "does not occur"),
        (Patch(heads=HEAD, position="two", donor=DONOR), "'two' does not occur in 'one six'"),
    ],
)
def test_an_edit_that_the_model_or_prompt_cannot_take_is_refused(lab, edit, message):
    with pytest.raises(ClaimsError, match=message):
        lab.run(PROMPT, edit)


def test_attention_to_a_later_token_is_refused(lab):
    with pytest.raises(ClaimsError, match="cannot attend to it"):
        lab.run(PROMPT, watch=[Watch(name="w", heads=HEAD, position="one", to="two")])


@pytest.mark.parametrize("bos", [True, False])
def test_text_stands_for_its_last_token_in_the_prompt_and_in_each_donor(folder, bos):
    lab, prompt, donor = (
        circuit_claims.load(folder, bos=bos),
        "<bos>né là, si",
        "et né là" if bos else "<bos>et né là",
    )
    assert [token.text for token in lab.tokens("ab")] == ["<bos>"] * bos + ["a", "b"]
    by_text = Patch(resid=[2], position="né", donor=donor)
    by_index = Patch(resid=[2], position=3, donor=donor, donor_position=6)
    first, second, clean = (lab.run(prompt, *edits).measurement for edits in ([by_text], [by_index], []))
    assert gap(first, second) == 0 < gap(first, clean)


def test_attention_is_free_once_there_is_a_patch(lab):
    patch, edit = Patch(heads=HEAD, scale=0), Edit(features=HEAD, value=0)
    assert [lab.run(PROMPT, *edits).measurement.attention for edits in ([edit], [edit, patch])] == [
        "frozen",
        "free",
    ]
    assert Request(prompt=PROMPT, edits=[patch.model_dump()]).attention == "free"
    frozen = lab.run(PROMPT, patch, attention="frozen").measurement
    assert Measurement.model_validate_json(frozen.model_dump_json(exclude_defaults=True)) == frozen
    assert frozen.attention == "frozen"


def test_patches_that_change_nothing_are_listed(lab):
    early, restore = Patch(resid=[1], donor=DONOR), Patch(heads=[(2, 0)])
    expected = {
        (early,): (),
        (restore,): (0,),
        (early, restore): (),
        (early.model_copy(update={"direct": True}), restore): (1,),
        (Patch(heads=HEAD, donor=DONOR, position="one"),): (0,),
        (Patch(mlp=[1], donor=[PROMPT, PROMPT, PROMPT]),): (0,),
        (Patch(heads=HEAD, scale=0, direct=True, position=2),): (0,),
        (Patch(heads=HEAD, scale=0), Patch(heads=HEAD, scale=2, direct=True)): (),
        (Patch(heads=HEAD, scale=0, direct=True), Patch(heads=HEAD, scale=2, direct=True)): (0,),
        (Patch(heads=HEAD, lasting=True, position=slice(None)),): (0,),
        (Edit(features=HEAD, add=0), Edit(features=[(2, 2)], add=1e-3)): (0,),
        (Edit(features=[(1, 0, 2), (1, 3, 2)], scale=2),): (),
        (Steer(layer=1, vector=[0] * tiny.WIDTH), Steer(layer=1, vector=VECTOR)): (0,),
    }
    results = lab.measure([Request(prompt=PROMPT, edits=edits) for edits in expected])
    assert [result.measurement.idle_edits for result in results] == list(expected.values())


def test_a_direct_patch_runs_no_block(lab):
    lab.engine().forget_prefixes()
    rows, block = [], lab.engine().network.blocks[-1]
    with block.ln_1.register_forward_hook(lambda _, __, output: rows.append(output.shape[1])):
        patches = [Patch(heads=[(0, head)], scale=0, direct=True) for head in range(4)]
        lab.measure([Request(prompt="abcde", edits=[patch]) for patch in patches])
    assert rows[0] == len(lab.tokens("abcde"))


def test_a_snapshot_holds_attention(lab):
    clean, patched = (
        drift.outline(lab.run(PROMPT, *edits, watch=[LOOK]).measurement)
        for edits in ([], [Patch(mlp=[2], scale=0)])
    )
    tolerance, moved = drift.TOLERANCES["float32"], clean | {"attention": patched["attention"]}
    [difference] = drift.differences(clean, moved, tolerance)
    assert difference.startswith("the attention of look went from")
    del clean["attention"]
    assert not list(drift.differences(clean, moved, tolerance))


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (Patch(heads=HEAD, scale=0), "set heads 1.2 at position -1 to 0 x clean"),
        (
            Patch(resid=[3], donor="b", position="a", direct=True),
            "'a' to 1 x that on 'b', for the logits alone",
        ),
        (
            Patch(mlp=[3], donor=["a", "b"], lasting=True),
            "over 2 donors, such as 'a', and through the answer",
        ),
        (Edit(features=[(1, 5, 2)], add=3), "add 3 to 1/2 at positions 5"),
        (Steer(layer=1, vector=VECTOR, scale=2), "add 2 x a vector to MLP 1"),
    ],
)
def test_a_failure_describes_each_edit(edit, words):
    assert words in describe_edit(edit)


CLAIM = '''
import pytest
from circuit_claims import Edit, Patch, Steer, Watch, exceeds

@pytest.mark.claim("patched", subject="tiny.toml")
def test_patched(lab, check):
    """Every kind of edit."""
    edits = [
        Patch(heads=[(1, lab.shape.heads - 1)], donor=["one six", "one ten"], position=slice(2, None)),
        Patch(mlp=[2], scale=0, direct=True, position=lab.tokens("one two")[-1].position),
        Edit(features=[(0, 3, 1)], add=2, lasting=True),
        Steer(layer=1, vector=[0.25] * lab.shape.width, position="one"),
    ]
    watch = Watch(name="look", heads=[(2, 1)], to="one")
    result = lab.run("one two", *edits, answers=[" a", " b"], watch=[watch])
    check(exceeds(result.attention("look")[0] + abs(result.logit_difference(" a", " b")), 0, "it is positive"))

@pytest.mark.claim("swept", subject="tiny.toml")
@pytest.mark.parametrize("scales", [[0], [0, 1], [1]], ids=["zero", "both", "one"])
def test_swept(lab, check, scales):
    """A sweep, in which a scale of one changes nothing."""
    sweep = lab.sweep(["one two"], mlp=range(4), scales=scales, answers=[" a", " b"])
    check(exceeds(0, sweep.logprobs.min(), "it is negative"))
'''


def test_every_kind_of_edit_and_a_sweep_are_recorded_and_replay(folder, run_pytest):
    Path("tiny.toml").write_text(f'model = "{folder.as_posix()}"')
    Path("test_mine.py").write_text(CLAIM)
    done = run_pytest()
    cases = {id: (case.holds, case.marks) for id, case in done.cases("swept").items()}
    assert cases == {"zero": (True, []), "both": (True, []), "one": (None, ["no-edit"])}
    Path("out").rename("first")
    Path("tiny.toml").write_text('model = "./gone"')
    [replayed] = run_pytest("--claims-subject=first").record.runs
    assert (replayed.replayed, replayed.claims[0].verdict) == (True, "holds")
    assert replayed.claims == done.record.runs[0].claims


def test_a_logit_difference_is_the_log_of_a_ratio(lab):
    result = lab.run(PROMPT, answers=[" a", " b"], watch=[LOOK])
    assert math.exp(result.logit_difference(" a", " b")) == pytest.approx(
        result.probability(" a") / result.probability(" b")
    )
    with pytest.raises(ClaimsError, match="ask for attention"):
        result.activations("look")


def test_a_model_loads_by_its_hub_id_and_a_mistyped_file_is_no_hub_id():
    lab = circuit_claims.load("someone/some-model", bos=False, dtype="bfloat16")
    assert (lab.subject.model, lab.subject.bos, lab.subject.dtype) == (
        "someone/some-model",
        False,
        "bfloat16",
    )
    with pytest.raises(ClaimsError, match="neither a file nor a built-in"):
        circuit_claims.load("subjects/mine.toml")


def test_a_reference_that_cannot_run_leaves_the_model_loaded(lab):
    engine = lab.engine()
    with pytest.raises(Unsupported):
        lab.engine("circuit-tracer")
    assert lab.engines.loaded is engine


@needs_circuit_tracer
def test_circuit_tracer_agrees_where_it_can_and_is_absent_where_it_cannot(tiny_subject):
    features = [(layer, index) for layer in (0, 2) for index in range(6)]
    can = [
        Edit(features=features, scale=3, donor=[DONOR, "two one"], position="one"),
        Edit(features=[(layer, index + 1, index) for layer, index in features], scale=-2),
    ]
    cannot = [
        Patch(heads=HEAD, scale=0),
        Edit(features=HEAD, add=1),
        Edit(features=HEAD, value=1, lasting=True),
    ]
    watch = Watch(name="placed", features=[(3, 2, 1), (1, -1, 4)])
    requests = [Request(prompt=PROMPT, edits=[edit], watch=[watch]) for edit in can + cannot]
    requests.append(Request(prompt=PROMPT, watch=[LOOK]))
    ours, theirs = (
        engine(tiny_subject("llama")).measure(requests) for engine in (FastEngine, ReferenceEngine)
    )
    assert max(map(gap, ours[:2], theirs[:2], strict=True)) < 1e-4
    assert theirs[2:] == [None] * 4


def test_only_tokens_that_are_read_go_through_the_last_mlp(lab):
    rows, block = [], lab.engine().network.blocks[-1]
    with block.mlp.register_forward_hook(lambda _, __, output: rows.append(output.shape[1])):
        lab.run("fghij")
        lab.read(["klmno"], site=Site("resid_post", 3), position=[1, 2])
        lab.loss(["pqrst"])
    assert (rows[0], *rows[-2:]) == (1, 2, 6)


@pytest.mark.parametrize(
    "edits",
    [[], [Patch(heads=HEAD, scale=0, direct=True, lasting=True)], [Patch(heads=HEAD, scale=0, position=1)]],
)
def test_an_answer_may_run_on_into_a_longer_prompt_of_its_batch(lab, edits):
    short = Request(prompt="uv", edits=edits, answers=["wxy"])
    [alone], [together, _] = lab.measure([short]), lab.measure([short, Request(prompt="uvwxyz")])
    assert together.logprob("wxy") == pytest.approx(alone.logprob("wxy"), abs=1e-4)
