"""Each job against the script that a researcher would write for it. The results must be equal.

`-k random` needs no download: it takes random weights of GPT-2's size, and on a GPU of Gemma-2-2b's too.
`random-narrow` has so few weights that only the host's work counts, as it does for small jobs on a GPU.
"""

import time
from functools import partial

import numpy as np
import pytest
import torch
import transformers

import circuit_claims
from benchmarks.scripts import Script
from benchmarks.sentences import WORDS, answer_ids, ids, indirect_objects, openings, unrelated
from circuit_claims import Patch, Request, Site, Steer
from circuit_claims.engine.forward import network
from circuit_claims.models.device import choose_device
from tests.kit import tiny

MODELS = {"gpt2": "openai-community/gpt2", "smollm2": "HuggingFaceTB/SmolLM2-135M"}
NARROW = {"hidden_size": 24, "intermediate_size": 32, "num_attention_heads": 6, "num_key_value_heads": 3}
RANDOM = {
    "random-124m": transformers.GPT2Config(bos_token_id=2, eos_token_id=1),
    "random-narrow": transformers.LlamaConfig(
        bos_token_id=2, eos_token_id=1, num_hidden_layers=26, vocab_size=20_000, **NARROW
    ),
}
if torch.cuda.is_available():
    RANDOM["random-2b"] = transformers.Gemma2Config()
EVERYWHERE = slice(None)


def save_random(folder, config):
    tiny.save_tokenizer(folder, WORDS, size=config.vocab_size)
    torch.manual_seed(0)
    with choose_device(None):
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module", params=[*MODELS, *RANDOM])
def lab(request, tmp_path_factory):
    name = request.param
    lab = circuit_claims.load(MODELS.get(name) or save_random(tmp_path_factory.mktemp(name), RANDOM[name]))
    with pytest.MonkeyPatch.context() as patch:
        if name == "random-narrow":  # a GPU takes torch's own products
            patch.setattr(network, "speed_up_products", lambda model: None)
        lab.engine()
    return lab


@pytest.fixture(scope="module")
def script(lab):
    engine = lab.engine()
    return Script(engine.checkpoint.download(), engine.device)


@pytest.fixture
def race(lab, report, benchmark):
    """The two take turns on new inputs, for five rounds or fifteen seconds. The median of their ratios counts."""

    def run(inputs, ours, theirs, tolerance=1e-3, every=1):
        """A script that takes a pass for each of many heads is timed on `every` so many, and its time multiplied."""
        times = []
        while len(times) < 5 and np.sum(times) < 15:
            lab.engine().forget_prefixes()  # sentences begin alike
            given, start = inputs(), time.perf_counter()
            found, between = ours(given), time.perf_counter()
            with torch.inference_mode():
                expected = theirs(given)
                expected = expected.cpu().numpy() if isinstance(expected, torch.Tensor) else expected
            times.append((between - start, time.perf_counter() - between))
            if isinstance(expected, np.ndarray):
                found = found if every == 1 else found[:, ::every]
                np.testing.assert_allclose(
                    np.reshape(found, expected.shape), expected, atol=tolerance, rtol=1e-4
                )
            else:
                assert found == expected
        benchmark.pedantic(lambda: None)  # so that the figures are saved with the others
        mine, scripts = np.transpose(times)
        report(seconds=np.median(mine), times_the_script=every * np.median(scripts / mine))

    return run


@pytest.fixture(params=[True, False], ids=["logprobs", "differences"])
def sweep(request, lab, script, monkeypatch):
    """With every logit, or with only the answers'. The script does likewise."""
    monkeypatch.setattr(script, "every_logit", request.param)
    return partial(lab.sweep, logprobs=request.param)


def heads_of(lab, most=144):
    """All of GPT-2's; of a model with more, as many, evenly spread."""
    every = [(layer, head) for layer in range(lab.shape.layers) for head in range(lab.shape.heads)]
    return [every[i] for i in np.linspace(0, len(every) - 1, most).round().astype(int)]


@pytest.mark.parametrize(
    ("position", "donor"), [(-1, "subject"), (EVERYWHERE, "subject"), (EVERYWHERE, "names")], ids=str
)
def test_patching_heads(lab, script, race, sweep, position, donor):
    heads = heads_of(lab)
    race(
        partial(indirect_objects, 8, donor),
        lambda x: (
            sweep(x.prompts, heads=heads, positions=[position], donors=x.donors, answers=x.answers).metric
        ),
        lambda x: script.patch_heads(
            ids(lab, x.prompts), ids(lab, x.donors), answer_ids(lab, x.answers), heads[::4], position
        ),
        every=4,
    )


@pytest.mark.parametrize("donors", [20, 500])
def test_mean_ablation_of_heads(lab, script, race, donors):
    heads = heads_of(lab)

    def ours(given):
        x, others = given
        return lab.sweep(x.prompts, heads=heads, donors=[others] * len(x.prompts), answers=x.answers).metric

    def theirs(given):
        x, others = given
        return script.mean_ablate_heads(
            ids(lab, x.prompts), ids(lab, others), answer_ids(lab, x.answers), heads
        )

    race(lambda: (indirect_objects(2), indirect_objects(donors, "names").donors), ours, theirs)


@pytest.mark.parametrize(("calls", "preamble"), [(1, 0), (24, 0), (12, 20)])
def test_one_call_of_run_after_another(lab, script, race, calls, preamble):
    """As in a notebook: the same prompt each time, after so many other sentences, and another head zeroed."""
    heads = heads_of(lab, calls) if calls > 1 else [(lab.shape.layers // 2, 1)]

    def inputs():
        x = indirect_objects(preamble + 1)
        return " ".join(x.prompts), x.answers[-1]

    def ours(given):
        prompt, answers = given
        results = (lab.run(prompt, Patch(heads=[head], scale=0), answers=answers) for head in heads)
        return [result.logit_difference(*answers) for result in results]

    def theirs(given):
        tokens, answers = ids(lab, given[:1]), answer_ids(lab, given[1:])
        return torch.cat([script.with_a_head_zeroed(tokens, answers, head) for head in heads])

    race(inputs, ours, theirs)


def test_many_requests_with_one_edit(lab, script, race):
    head = (lab.shape.layers // 2, 1)
    edits = [Patch(heads=[head], scale=0)]

    def ours(x):
        pairs = list(zip(x.prompts, x.answers, strict=True))
        results = lab.measure(
            Request(prompt=prompt, edits=edits, answers=answers) for prompt, answers in pairs
        )
        return [result.logit_difference(*answers) for result, answers in zip(results, x.answers, strict=True)]

    race(
        partial(indirect_objects, 100),
        ours,
        lambda x: script.with_a_head_zeroed(ids(lab, x.prompts), answer_ids(lab, x.answers), head),
    )


def steered(lab, script, new):
    """Ours and the script's, each a function of the prompts."""
    engine, layer = lab.engine(), lab.shape.layers // 2
    vector, tokenizer = (
        torch.randn(lab.shape.width, generator=torch.manual_seed(0)),
        engine.vocabulary.tokenizer,
    )
    steer = Steer(layer=layer, vector=vector.tolist(), lasting=True)

    def theirs(given):
        written = script.steered(
            ids(lab, given), layer, vector.to(engine.device), new, tokenizer.eos_token_id
        )
        texts = (engine.vocabulary.continuation(tuple(each)) for each in written.tolist())
        return [text.partition(tokenizer.eos_token)[0] for text in texts]

    return lambda given: lab.generate(given, steer, tokens=new), theirs


@pytest.mark.parametrize(("prompts", "length", "new"), [(16, 10, 40), (64, 10, 10), (4, 300, 100)])
def test_steered_text(lab, script, race, prompts, length, new):
    race(partial(unrelated, prompts, length), *steered(lab, script, new))


@pytest.mark.parametrize("new", [10, 40])
def test_steered_text_of_one_prompt_at_a_time(lab, script, race, new):
    """Guessing ahead gains where a text repeats itself, so these are English, and all of them count."""
    race(
        partial(openings, 8),
        *(
            lambda given, write=write: [write([each]) for each in given]
            for write in steered(lab, script, new)
        ),
    )


@pytest.mark.parametrize(("texts", "length"), [(2, 200), (1, 20), (4, 1000)])
def test_loss_with_a_head_zeroed(lab, script, race, texts, length):
    head = (lab.shape.layers // 2 - 1, 1)
    race(
        partial(unrelated, texts, length),
        lambda given: lab.loss(given, Patch(heads=[head], scale=0, position=EVERYWHERE)),
        lambda given: script.loss(ids(lab, given), head),
    )


def test_loss_with_a_direction_projected_out_of_every_layer(lab, script, race):
    direction, layers = torch.randn(lab.shape.width, generator=torch.manual_seed(0)), range(lab.shape.layers)
    edit = Patch(resid=layers, project_out=direction, position=EVERYWHERE)
    race(
        partial(unrelated, 4, 200),
        lambda given: lab.loss(given, edit),
        lambda given: script.loss_without(ids(lab, given), direction.to(lab.engine().device)),
    )


def test_loss_with_each_head_zeroed(lab, script, race):
    heads = heads_of(lab)
    race(
        partial(unrelated, 2, 200),
        lambda given: lab.sweep(given, heads=heads, positions=[EVERYWHERE], loss=True).loss,
        lambda given: torch.stack([script.loss(ids(lab, given), head).mean(1) for head in heads[::12]], 1),
        every=12,
    )


PROMPTS = {
    "many sentences": lambda: indirect_objects(1000).prompts,
    "many unrelated": partial(unrelated, 1000, 15),
    "one": partial(unrelated, 1, 15),
}


@pytest.mark.parametrize("prompts", PROMPTS)
def test_reading_a_site(lab, script, race, prompts):
    layer = 2 * lab.shape.layers // 3
    race(
        PROMPTS[prompts],
        lambda given: lab.read(given, site=Site("resid_post", layer)),
        lambda given: script.streams(ids(lab, given), [layer]),
        tolerance=1e-2,
    )


@pytest.mark.parametrize(("prompts", "length"), [(50, 15), (1, 500)])
def test_reading_every_pattern(lab, script, race, prompts, length):
    sites = [Site("pattern", layer) for layer in range(lab.shape.layers)]
    race(
        partial(unrelated, prompts, length),
        lambda given: lab.read(given, site=sites, position=EVERYWHERE),
        lambda given: script.patterns(ids(lab, given)),
    )


@pytest.mark.parametrize("prompts", PROMPTS)
def test_the_lens_at_every_layer(lab, script, race, prompts):
    [[answer]] = answer_ids(lab, [[" Mary"]])
    race(
        PROMPTS[prompts],
        lambda given: lab.lens(given, answers=[" Mary"], top=10).logprobs,
        lambda given: script.lens(ids(lab, given), answer),
    )


@pytest.mark.parametrize("prompts", [100, 2])
def test_path_patching_into_three_heads_queries(lab, script, race, sweep, prompts):
    if not script.is_gpt2:
        pytest.skip("the script knows only GPT-2")
    receivers, senders = [(9, 6), (9, 9), (10, 0)], heads_of(lab)[:120]
    into = [Site("q", *head) for head in receivers]
    race(
        partial(indirect_objects, prompts, "names"),
        lambda x: sweep(x.prompts, heads=senders, into=into, donors=x.donors, answers=x.answers).metric,
        lambda x: script.paths_into_queries(
            ids(lab, x.prompts), ids(lab, x.donors), answer_ids(lab, x.answers), senders[::12], receivers
        ),
        every=12,
    )
