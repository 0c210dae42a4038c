"""Each family of model against plain transformers: answers, edits, and every site."""

import math
from functools import cache

import pytest
import torch
import transformers

import circuit_claims
from circuit_claims import Circuit, ClaimsError, Edit, Patch, Request, Site, Watch
from circuit_claims.engine.fast import FastEngine
from circuit_claims.engine.readout.answers import Query
from circuit_claims.errors import Lacking
from circuit_claims.spec.subject import Subject
from tests.kit import tiny
from tests.kit.plain import assert_equal_with_and_without_edits, likeliest, modules, plain

_GEMMA_4_LARGE = {
    "hidden_size_per_layer_input": 0,
    "num_kv_shared_layers": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "use_bidirectional_attention": "vision",
    "layer_types": ["sliding_attention"] * 3 + ["full_attention"] * 2,
}
_GEMMA_4_EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 16,
}
FAMILIES = {kind: (kind, {}) for kind in tiny.CONFIGS} | {
    "gpt_neox, sequential": ("gpt_neox", {"use_parallel_residual": False}),
    "llama, one key for all heads": ("llama", {"num_key_value_heads": 1}),
    "gpt2, unscaled": ("gpt2", {"scale_attn_weights": False, "n_inner": None}),
    "gemma4, 31B": ("gemma4_text", _GEMMA_4_LARGE),
    "gemma4, 26B": ("gemma4_text", _GEMMA_4_LARGE | _GEMMA_4_EXPERTS),
    "smollm3, which no table names": ("smollm3", {}),
}
NO_NEURONS = {"gpt_oss", "qwen3_moe", "qwen3_5_moe_text", "gemma4, 26B"}
NO_EDGES = {name for name in FAMILIES if name.startswith("gemma4")}
PARALLEL = {"gpt_neox", "gptj", "phi"}


def families(without=()):
    installed = [name for name, (kind, _) in FAMILIES.items() if kind in transformers.CONFIG_MAPPING]
    return pytest.mark.parametrize("family", sorted(set(installed) - set(without)))


every_family = families()
PROMPT, LOGITS = "some text", Watch(name="logits", sites=[Site("logits")])


@pytest.fixture(scope="module")
def neurons(tmp_path_factory):
    @cache
    def engine(family):
        kind, changes = FAMILIES[family]
        if kind not in transformers.CONFIG_MAPPING:
            pytest.skip("needs transformers 5")
        folder = tiny.save_model(tmp_path_factory.mktemp(kind), kind, **changes)
        return FastEngine(Subject(name=kind, model=str(folder)))

    return engine


@families(without=NO_NEURONS)
def test_answers_and_neuron_edits_equal_plain_transformers(neurons, family):
    expected = assert_equal_with_and_without_edits(neurons(family), PROMPT, "né e", 1e-4)
    assert torch.tensor(expected).diff().abs().min() > 1e-3  # each edit could have been missed
    long = "a long one, past a block of attention. " * 8
    assert_equal_with_and_without_edits(neurons(family), long, "né e", 1e-4)


@every_family
def test_a_batch_of_long_answers_under_a_lasting_edit_equals_plain_transformers(neurons, family):
    engine, answer = neurons(family), "né e, past the window"
    model, prompts = plain(engine), [PROMPT, "some other, longer text", "s"]
    edit = Patch(resid=[1], scale=-1, position=slice(None), lasting=True)
    requests = [Request(prompt=p, edits=edits, answers=[answer]) for edits in ([], [edit]) for p in prompts]
    expected = [likeliest(engine, model, prompt, answer) for prompt in prompts]
    modules(model, 1)[0].register_forward_pre_hook(lambda _, x: (-x[0], *x[1:]))
    expected += [likeliest(engine, model, prompt, answer) for prompt in prompts]
    measured = [math.log(each.answers[answer]) for each in engine.measure(requests)]
    assert measured == pytest.approx(expected, abs=1e-3)
    assert expected[:3] != pytest.approx(expected[3:], abs=0.1)


@every_family
def test_patterns_equal_plain_transformers_and_writing_one_back_changes_nothing(neurons, family):
    engine, site = neurons(family), Site("pattern", 2)
    watch = Watch(name="pattern", sites=[site])
    unchanged, halved = ([Patch(sites=[Site("pattern", 2, 1)], scale=scale)] for scale in (1, 0.5))
    clean, same, other, by_z = engine.measure(
        [
            Request(prompt=PROMPT, edits=edits, watch=[watch, LOGITS])
            for edits in ([], unchanged, halved, [Patch(sites=[Site("z", 2, 1)], scale=0.5)])
        ]
    )
    patterns = plain(engine)(
        torch.tensor([engine.vocabulary.prompt(PROMPT)]), output_attentions=True
    ).attentions
    theirs = patterns[0 if family.startswith("qwen3_5") else 2][0, :, -1]
    assert clean.patterns["pattern"] == pytest.approx(theirs.flatten().tolist(), abs=1e-4)
    assert same.activations["logits"] == pytest.approx(clean.activations["logits"], abs=1e-4)
    assert other.activations["logits"] == pytest.approx(by_z.activations["logits"], abs=1e-4)
    assert other.activations["logits"] != pytest.approx(clean.activations["logits"], abs=1e-3)


@pytest.mark.parametrize(
    ("family", "edit", "message"),
    [
        ("gpt_oss", Edit(features=[(1, 1)], value=1), "no mlp_post in layer 1, since its MLP is a mixture"),
        ("olmo2", Watch(name="w", sites=[Site("ln2_normalized", 1)]), "no ln2_normalized in layer 1"),
        ("gptj", Patch(sites=[Site("resid_mid", 0)], scale=0), "no resid_mid in layer 0"),
        (
            "qwen3_5_text",
            Patch(heads=[(1, 0)], scale=0),
            "no z in layer 1, since its attention there is linear",
        ),
        (
            "qwen3_5_text",
            Circuit(edges=[(Site("embed"), Site("logits"))], donor="more text"),
            "no q in layer 0",
        ),
        ("gemma4_text", Patch(sites=[Site("k", 4)], scale=0), "no k in layer 4, since it takes an earlier"),
        ("gemma4_text", Patch(mlp=[1], scale=0, direct=True), "has no edges"),
        ("gemma4, 31B", Patch(sites=[Site("v", 3)], scale=0), "no v in layer 3, since one projection"),
        ("gemma4, 26B", Patch(sites=[Site("mlp_in", 3)], scale=0), "no mlp_in in layer 3, since experts"),
    ],
)
def test_a_site_that_a_model_lacks_is_refused_by_name(neurons, family, edit, message):
    asked = {"watch" if isinstance(edit, Watch) else "edits": [edit]}
    with pytest.raises(Lacking, match=message):
        neurons(family).measure([Request(prompt=PROMPT, **asked)])


@families(without={*NO_EDGES, "qwen3_5_text", "qwen3_5_moe_text"})
def test_an_edges_score_is_the_slope_of_patching_it(neurons, family):
    lab, donor, answers = circuit_claims.load(neurons(family).subject.model), "same test", ["a", "b"]
    found = lab.attribute([PROMPT], donors=[donor], answers=answers, steps=1)
    scores = dict(zip(found.edges, found.scores, strict=True))
    everywhere = {"position": slice(None)}
    for sender, receiver in [(Site("mlp_out", 0), Site("k", 2, 0)), (Site("mlp_out", 1), Site("mlp_in", 2))]:
        own, theirs = (lab.read([text], site=sender, **everywhere)[0] for text in (PROMPT, donor))
        up, down = (
            lab.run(
                PROMPT,
                Patch(sites=[sender], add=own - theirs, scale=step, into=[receiver], **everywhere),
                answers=answers,
            )
            for step in (2e-3, -2e-3)
        )
        slope = (up.logprob("a") - up.logprob("b") - down.logprob("a") + down.logprob("b")) / 4e-3
        assert scores[sender, receiver] == pytest.approx(slope, rel=0.05, abs=5e-3)


def test_no_batch_crosses_into_longropes_other_rotation(neurons):
    with pytest.raises(ClaimsError, match="run past the model's 512 positions"):
        neurons("phi3").measure([Request(prompt="a" * 510, answers=["b c d e"])])


@every_family
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_fused_norms_round_as_the_models_own(neurons, family, dtype):
    engine = FastEngine(neurons(family).subject.model_copy(update={"dtype": dtype}), "cpu")
    theirs = engine.checkpoint.load(engine.device, engine.dtype)
    x = (torch.randn(50, tiny.WIDTH, generator=torch.manual_seed(0), device="cpu") * 300).to(engine.dtype)
    name = f"{engine.checkpoint.architecture.decoder}.{engine.checkpoint.architecture.final_norm}"
    assert (engine.network.final_norm(x) == theirs.get_submodule(name)(x)).float().mean() > 0.99
    assert not type(engine.network.final_norm).__name__.endswith("RMSNorm")


def plain_site(model, layer, kind):
    """The module, and whether the site is its input."""
    block, attention_out, mlp_out = modules(model, layer)
    sandwich = model.config.model_type.startswith(("gemma", "olmo"))
    return {
        "resid_pre": (block, True),
        "z": (attention_out, True),
        "attn_out": (
            block.post_attention_layernorm if sandwich else attention_out or block.linear_attn,
            False,
        ),
        "ln2_out": (getattr(block, "mlp", None) or block.fc1, True),
        "mlp_post": (mlp_out, True),
        "mlp_raw_out": (mlp_out or block.mlp, False),
        "mlp_out": (block.post_feedforward_layernorm if sandwich else mlp_out or block.mlp, False),
    }[kind]


@every_family
@pytest.mark.parametrize("layer", [0, 2])
def test_each_site_reads_and_writes_as_a_forward_hook(neurons, family, layer):
    """One token's tensor is taken from another token."""
    engine, position, donor = neurons(family), -2, 3
    model, tokens = plain(engine), engine.vocabulary.prompt(PROMPT)
    [clean] = engine.measure([Request(prompt=PROMPT, watch=[LOGITS])])

    def patched(rows):
        if isinstance(rows, tuple):
            return patched(rows[0]), *rows[1:]
        rows = rows.clone()
        rows[..., position, :] = rows[..., donor, :]
        return rows

    for kind in ("resid_pre", "z", "attn_out", "ln2_out", "mlp_post", "mlp_raw_out", "mlp_out"):
        if kind in engine.checkpoint.anatomy.layers[layer].lacks:
            assert family in NO_NEURONS or (family, layer, kind) == ("qwen3_5_text", 0, "z")
            continue
        patch = Patch(sites=[Site(kind, layer)], position=position, donor_position=donor)
        [ours] = engine.measure([Request(prompt=PROMPT, edits=[patch], watch=[LOGITS])])
        module, is_input = plain_site(model, layer, kind)
        with (
            module.register_forward_pre_hook(lambda _, x: (patched(x[0]), *x[1:]))
            if is_input
            else module.register_forward_hook(lambda _, __, y: patched(y))
        ):
            theirs = model(torch.tensor([tokens])).logits[0, -1].tolist()
        assert ours.activations["logits"] == pytest.approx(theirs, abs=1e-4), kind
        assert clean.activations["logits"] != pytest.approx(theirs, abs=1e-3), kind


@families(without=NO_EDGES)
def test_the_edges_into_a_site_add_up_to_patching_it(neurons, family):
    """That holds the projections that edges run by themselves to those of the model's own blocks."""
    engine, taken = neurons(family), {"donor": "more text", "position": slice(None)}
    for site in (Site("q", 2), Site("k", 2, 0), Site("v", 2, 0), Site("mlp_in", 0)):
        stream = Site(
            "resid_mid" if site.kind == "mlp_in" and family not in PARALLEL else "resid_pre", site.layer
        )
        edits = [[], [Patch(sites=[site], **taken)], [Patch(sites=[stream], into=[site], **taken)]]
        measured = engine.measure([Request(prompt=PROMPT, edits=each, watch=[LOGITS]) for each in edits])
        clean, at_the_site, along_the_edge = (each.activations["logits"] for each in measured)
        assert along_the_edge == pytest.approx(at_the_site, abs=1e-4), site
        assert clean != pytest.approx(at_the_site, abs=1e-3), site


@families(without={*NO_EDGES, "olmo2", "olmo3"})
def test_the_stream_is_the_sum_of_its_parts(neurons, family):
    engine = neurons(family)
    hooks = [
        "hook_resid_pre",
        "hook_attn_out",
        "hook_resid_mid",
        "ln2.hook_normalized",
        "hook_mlp_out",
        "hook_resid_post",
    ]
    pre, attended, mid, normalized, mlp, post = engine.trace([engine.vocabulary.prompt(PROMPT)], [1], hooks)[
        1
    ]
    assert torch.allclose(mid, pre if family in PARALLEL else pre + attended, atol=1e-5)
    assert torch.allclose(post, pre + attended + mlp, atol=1e-5)
    centred = (
        mid - mid.mean() if family.startswith(("gpt2", "gpt_neox", "gptj", "opt")) or family == "phi" else mid
    )
    assert torch.allclose(normalized, centred / centred.square().mean().sqrt(), atol=1e-4)


@every_family
@pytest.mark.parametrize(
    "edit",
    [
        Edit(features=[(2, 1)], value=9),
        Edit(features=[(1, 1), (3, 2)], scale=-3, lasting=True),
        Patch(heads=[(2, 1)], scale=0, lasting=True),
        Patch(mlp=[1], scale=0, lasting=True),
        Patch(resid=[3], scale=2, lasting=True),
        Patch(sites=[Site("v", 2)], scale=0, lasting=True),
        Patch(mlp=[0], scale=0, into=[Site("q", 2, 1)], through_mlps=True, lasting=True),
    ],
)
def test_a_round_whose_originals_are_all_computed(neurons, family, edit):
    """It has no rows in the first layers."""
    engine = neurons(family)
    if (isinstance(edit, Edit) and family in NO_NEURONS) or (
        family in NO_EDGES and getattr(edit, "into", None)
    ):
        pytest.skip("the model lacks that site")
    request = Request(prompt=PROMPT, edits=[edit])
    batch = engine.batch(engine.resolve([Request(prompt=PROMPT), request]))
    batch.ask([Query(0, (7,), ())], top=1)
    alone = engine.batch(engine.resolve([request]))
    for tokens in ((7,), (7, 8)):  # the second needs the first layers again
        [expected], [step] = (
            alone.ask([Query(0, tokens, ())], top=5),
            batch.ask([Query(1, tokens, ())], top=5),
        )
        assert (step.ids, step.top) == (expected.ids, pytest.approx(expected.top, abs=1e-4))


@every_family
def test_the_logits_of_some_tokens_are_among_those_of_all(neurons, family):
    network, tokens = neurons(family).network, torch.tensor([70, 3, 9])
    resid = torch.randn(5, tiny.WIDTH, generator=torch.manual_seed(0))
    torch.testing.assert_close(network.logits(resid, tokens), network.logits(resid)[:, tokens])
