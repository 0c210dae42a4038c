"""Many edits at once. Everything runs on CUDA if it is there, and else on the CPU with fewer edits."""

import cProfile
import gc
import pstats
import subprocess
import sys
import time
from functools import partial

import numpy as np
import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import circuit_claims
from benchmarks.conftest import seconds
from benchmarks.swaps import Swaps
from circuit_claims.engine.forward import blocks
from circuit_claims.files import SUITE
from circuit_claims.lab.drift import TOLERANCES
from tests.kit import gemma

CUDA = torch.cuda.is_available()
H100_TOKENS = 56000
"""About the batch that an H100 gets at Gemma's size."""


@pytest.fixture(scope="module")
def full_size(tmp_path_factory):
    return Swaps(tmp_path_factory.mktemp("full"), "bfloat16")


@pytest.fixture(scope="module")
def narrow(tmp_path_factory):
    """Gemma's depth at width 16, on the CPU, so that little but the host's work counts."""
    return Swaps(tmp_path_factory.mktemp("narrow"), "float32", "cpu", **gemma.SMALL)


@pytest.mark.parametrize("position", [-1, 2])
@pytest.mark.parametrize("size", ["full_size", "narrow"])
def test_a_sweep_against_forward_hooks(request, timed, report, size, position):
    swaps = request.getfixturevalue(size)
    edits = 48_000 if size == "narrow" else 240_000 if CUDA else 480
    edits = edits if position == -1 else edits // 4
    ours, _ = timed(lambda: swaps.sweep(swaps.scales(edits), position), rounds=3)
    scales = swaps.scales(max(edits // 20, 48))
    free, theirs, gaps = swaps.sweep(scales, position, "free").logprobs.ravel(), [], []
    for attention in swaps.hooks:  # the faster is the rival
        expected = swaps.rival(attention, scales, position)
        theirs.append(seconds(partial(swaps.rival, attention, scales, position), rounds=1))
        gaps.append((gap := np.abs(free - expected)).max())
        assert gap.mean() < np.abs(free - np.roll(expected, len(scales) // 2)).mean() / 2  # the scales matter
    assert max(gaps) < TOLERANCES[swaps.lab.subject.dtype].logprob
    report(edits_a_second=edits / ours, hooks_edits_a_second=len(free) / min(theirs), largest_gap=max(gaps))


@pytest.mark.parametrize("size", ["full_size", "narrow"])
def test_requests_that_are_already_built(request, timed, report, monkeypatch, size):
    swaps = request.getfixturevalue(size)
    edits = 240 if size == "full_size" and not CUDA else 20_004
    batches = [swaps.requests(swaps.scales(edits)) for _ in range(8)]
    ours, results = timed(lambda: swaps.lab.measure(batches.pop()), rounds=3)
    assert len(results) == edits
    monkeypatch.setattr(gc, "disable", lambda: None)
    collecting = seconds(lambda: swaps.lab.measure(batches.pop()), rounds=3)
    report(edits_a_second=edits / ours, with_the_garbage_collector=edits / collecting)


def calls(work):
    with cProfile.Profile() as profile:
        work()
    return pstats.Stats(profile).total_calls


def test_python_calls_for_each_further_edit(narrow, benchmark, report, monkeypatch):
    monkeypatch.setattr(narrow.engine, "batch_tokens", H100_TOKENS)
    benchmark.pedantic(lambda: narrow.sweep(narrow.scales(12)))
    sweeps = [calls(partial(narrow.sweep, narrow.scales(n))) for n in (1200, 13200)]
    measures = [calls(partial(narrow.lab.measure, narrow.requests(narrow.scales(n)))) for n in (1200, 13200)]
    report(sweep=(sweeps[1] - sweeps[0]) / 12000, measure=(measures[1] - measures[0]) / 12000)


class Counting(TorchDispatchMode):
    """Shows `count` the operators that really run. In inference mode, those made of others arrive whole."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        with self:
            result = operator.decompose(*args, **kwargs or {})
        if result is NotImplemented:
            result = operator(*args, **kwargs or {})
            self.count(operator, (*args, result))
        return result


class Operators(Counting):
    """Counts those that compute something, and apart from them those that only make a view."""

    computing = views = 0

    def count(self, operator, _):
        self.views += operator.is_view
        self.computing += not operator.is_view


def test_operators_for_20000_edits(request, benchmark, report, monkeypatch):
    """Without a GPU, the narrow model is given a GPU's sizes of batch."""
    swaps = request.getfixturevalue("full_size" if CUDA else "narrow")
    if not CUDA:
        monkeypatch.setattr(swaps.engine, "batch_tokens", H100_TOKENS)
        monkeypatch.setattr(blocks, "_CPU_SCORES", blocks._GPU_SCORES)
    benchmark.pedantic(lambda: swaps.sweep(swaps.scales(12)))
    with Operators() as counted:
        swaps.sweep(swaps.scales(20_004))
    report(operators=counted.computing, further_views=counted.views)


class Traffic(Counting):
    """Adds up the bytes that operators read and write in tensors of this width. A gather reads few of them."""

    def __init__(self, width):
        super().__init__()
        self.width, self.bytes = width, 0

    def count(self, operator, values):
        if not operator.is_view and operator.overloadpacket.__name__ not in ("gather", "mm", "new_empty"):
            tensors = [t for t in values if isinstance(t, torch.Tensor) and t.dim() > 1]
            self.bytes += sum(t.nbytes for t in tensors if t.shape[1:].numel() == self.width)


def test_passes_over_the_logits(tmp_path, benchmark, report):
    """After the product that makes them. An operator counts as reading its input once, as most do."""
    vocabulary, edits = 256_000, 240
    swaps = Swaps(tmp_path, "bfloat16", **gemma.SMALL | {"vocab_size": vocabulary})
    benchmark.pedantic(lambda: swaps.sweep(swaps.scales(12)))
    with Traffic(vocabulary) as counted:
        swaps.sweep(swaps.scales(edits))
    report(bytes_a_logit=counted.bytes / edits / vocabulary)


MILLION = """
import re, sys
from pathlib import Path
from benchmarks.swaps import PROMPTS, Swaps
from tests.kit import gemma

swaps = Swaps(Path(sys.argv[1]), "float32", "cpu", **gemma.SMALL)
for values in ([1], [-2, -1, 1, 2, 4, 8]):  # not scales, since a sweep skips those of a zero
    features = [(20, index) for index in range(1 if values == [1] else 13889)]
    sweep = swaps.lab.sweep(PROMPTS, features=features, values=values, answers=[" INR"])
    field = "VmRSS" if values == [1] else "VmHWM"  # what is in use once loaded, and then the peak
    print(int(re.search(field + r":\\s+(\\d+)", Path("/proc/self/status").read_text())[1]) * 1024)
assert sweep.top.size > 1_000_000
"""


def test_the_memory_of_a_million_edits(timed, report, tmp_path):
    command = [sys.executable, "-c", MILLION, tmp_path]
    _, printed = timed(lambda: subprocess.check_output(command, cwd=SUITE), rounds=1, warmup=0)
    loaded, peak = map(int, printed.split())
    report(gigabytes_above_the_model=(peak - loaded) / 1e9)


@pytest.fixture(scope="module")
def gpt2():
    lens = pytest.importorskip("transformer_lens")
    lab = circuit_claims.load("openai-community/gpt2", device="cpu")
    folder = lab.engine().checkpoint.folder
    weights = transformers.AutoModelForCausalLM.from_pretrained(folder)
    model = lens.HookedTransformer.from_pretrained_no_processing(
        "gpt2", hf_model=weights, device="cpu", tokenizer=transformers.AutoTokenizer.from_pretrained(folder)
    )
    return lab, model.requires_grad_(False)


@pytest.mark.parametrize("position", [-1, slice(None)], ids=["last", "all"])
def test_patching_each_of_gpt2s_heads(gpt2, timed, report, position):
    import pandas as pd
    from transformer_lens import patching

    lab, model = gpt2
    prompt, donor = (
        f"When John and Mary went to the store, {name} gave a drink to" for name in ("John", "Mary")
    )
    heads = [(layer, head) for layer in range(12) for head in range(12)]
    conditions = iter(range(9))

    def sweep():
        unseen = [" Mary", " John", f" {next(conditions)}"]  # so that the lab does not remember it
        return lab.sweep([prompt], heads=heads, positions=[position], donors=[donor], answers=unseen)

    def theirs():
        tokens, donated = (
            torch.tensor([[token.id for token in lab.tokens(each)]]) for each in (prompt, donor)
        )
        mary, john = (lab.tokens(name)[-1].id for name in (" Mary", " John"))
        shared = model, tokens, model.run_with_cache(donated)[1], lambda x: x[0, -1, mary] - x[0, -1, john]
        if position != -1:
            return patching.get_act_patch_attn_head_out_all_pos(*shared)
        rows = pd.DataFrame([(layer, -1, head) for layer, head in heads], columns=["layer", "pos", "head"])
        setter = patching.layer_pos_head_vector_patch_setter
        return patching.generic_activation_patch(*shared, setter, "z", index_df=rows)

    ours, swept = timed(sweep, rounds=3)
    start = time.perf_counter()  # 144 passes need no warming up
    expected, rival = theirs().ravel().numpy(), time.perf_counter() - start
    assert np.abs(swept.logit_difference().ravel() - expected).max() < 1e-3
    report(seconds=ours, times_transformer_lens=rival / ours)
