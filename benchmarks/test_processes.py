"""Whole commands, against a script that only imports, loads SmolLM2 and runs one prompt."""

import sys
import time

import pytest
import tomlkit
import torch
import transformers
from safetensors.torch import load_file, save_file

from benchmarks.processes import CLI, run
from circuit_claims.record.reading import read_record
from circuit_claims.spec.finding import load_study
from circuit_claims.spec.subject_file import load_subject
from circuit_claims.tools.cli import main
from tests.kit import gemma, tiny
from tests.kit.hub import Hub, online
from tests.kit.records import real_record

SELECTIONS = {
    "the post": ["-m", "gpu and not beyond", "--subject=smollm2-360m"],
    "no circuit or parity": [
        "-m",
        "gpu",
        "--subject=smollm2-360m",
        "-k",
        "not test_7_circuit and not parity",
    ],
    "all": ["-m", "gpu", "--subject=smollm2-360m"],
    "ioi": ["-m", "gpu", "--study=ioi", "--subject=gpt2"],
}


@pytest.mark.parametrize("claims", SELECTIONS)
def test_pytest(script, timed, report, tmp_path, claims):
    command = [sys.executable, "-m", "pytest", *SELECTIONS[claims], f"--out={tmp_path}"]
    took, peak = timed(lambda: run(*command), rounds=5 if claims == "the post" else 1, warmup=0)
    report(script_seconds=script, scripts=took / script, peak_gb=peak)


@pytest.mark.parametrize(("kind", "count"), [("full", 1), ("full", 4), ("lora", 1), ("lora", 4)])
def test_checkpoints(script, timed, report, tmp_path, kind, count):
    """The post's claims on SmolLM2, and on checkpoints that differ from it in nothing but their files."""
    name, revision = load_subject("smollm2-360m")[0].model.split("@")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, revision=revision, dtype=torch.bfloat16)
    if kind == "lora":
        peft = pytest.importorskip("peft")
        model = peft.get_peft_model(
            model, peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")
        )
    folders = [tmp_path / f"checkpoint-{step}" for step in range(count)]
    for folder in folders:
        model.save_pretrained(folder)
    del model
    command = [CLI, "verify", "--subject=smollm2-360m", "-m", "not beyond", f"--out={tmp_path}/run"]
    took, peak = timed(lambda: run(*command, *(f"--model={each}" for each in folders)), rounds=1, warmup=0)
    assert len(read_record(tmp_path / "run").runs) == count + 1
    report(scripts=took / script, peak_gb=peak)


def save_knowing_model(folder, answers):
    """After an answer in lower case it gives that answer, and then a semicolon."""
    tiny.save_model(folder, "llama", words=[*answers, *map(str.lower, answers)], tie_word_embeddings=False)
    vocab, weights = (
        tiny.save_tokenizer(folder, [*answers, *map(str.lower, answers)]),
        load_file(folder / "model.safetensors"),
    )
    for name, weight in weights.items():
        weight.fill_(1) if "norm" in name else weight.mul_(1e-3)
    directions = torch.nn.functional.normalize(torch.randn(len(answers) + 1, tiny.WIDTH))
    embed, unembed = weights["model.embed_tokens.weight"], weights["lm_head.weight"]
    unembed[vocab[";"]] = directions[-1]
    for answer, direction in zip(answers, directions, strict=False):
        embed[vocab[answer.lower()]], unembed[vocab[answer]], embed[vocab[answer]] = (
            direction,
            direction,
            directions[-1],
        )
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def test_ten_times_the_world_study(timed, report, tmp_path):
    """Ten times the members, on a tiny model: batches are of a fixed size, so only our books can grow."""
    world, figures = load_study("world"), []
    save_knowing_model(tmp_path / "model", [group.answer for group in world.groups.values()])
    supernodes = {name: [[1 + i // 48, i % 48]] for i, name in enumerate(world.groups)}
    (tmp_path / "tiny.toml").write_text(tomlkit.dumps({"model": "model", "supernodes": supernodes}))
    for times in (1, 10):
        study = world.model_dump(mode="json", exclude_defaults=True) | {
            "claims": ["swap-rate"],
            "template": "in {}",
        }
        study["groups"] = {name: g for name, g in study["groups"].items() if not g.get("development")}
        for group in study["groups"].values():
            group["members"] = [f"{i} {group['answer'].lower()}" for i in range(2 * times)]
            group["discovery"] = []
        (tmp_path / "big.toml").write_text(tomlkit.dumps(study))
        command = [
            CLI,
            "verify",
            f"--study={tmp_path}/big.toml",
            f"--subject={tmp_path}/tiny.toml",
            f"--out={tmp_path}/{times}",
        ]
        start = time.perf_counter()
        peak = (
            run(*command, codes=(0, 1))
            if times == 1
            else timed(lambda c=command: run(*c, codes=(0, 1)), 1, 0)[1]
        )
        figures.append((time.perf_counter() - start, peak))
    assert (tmp_path / "10/record.json").stat().st_size > 5 * (tmp_path / "1/record.json").stat().st_size
    report(times_as_long=figures[1][0] / figures[0][0], times_the_memory=figures[1][1] / figures[0][1])


@pytest.mark.parametrize(
    "command",
    [
        "discover --subject=smollm2-360m --out={}/found.toml",
        "graph --subject=smollm2-360m --out={}",
        "train --model=HuggingFaceTB/SmolLM2-360M --dtype=bfloat16 --samples=6000 --layers=26-31 --out={}/new",
    ],
    ids=lambda command: command.split()[0],
)
def test_tool(script, timed, report, tmp_path, command):
    took, peak = timed(lambda: run(CLI, *command.format(tmp_path).split()), rounds=1, warmup=0)
    report(scripts=took / script, peak_gb=peak)


@pytest.mark.parametrize(
    "command",
    [
        "--help",
        "verify --collect-only",
        "verify --subject=gemma-2-2b-published --out={out}",
        "verify --subject={record} --out={out}",
        "report {record} --out={out}/report.html",
        "compare {record} {record}",
        "cite {record}",
    ],
)
def test_without_a_model(script, timed, report, tmp_path, command):
    words = command.format(record=real_record(tmp_path), out=tmp_path).split()
    code = int(command.startswith("verify --subject={record}"))  # its features were chosen by their effect
    took, _ = timed(lambda: run(CLI, *words, codes=(code,)), rounds=3)
    report(seconds=took, scripts=took / script)


def test_the_post_at_gemmas_size_from_a_mock_hub(gemma_files, timed, report, tmp_path):
    """The full-size rehearsal of `gemma-2-2b`. The weights are random, so its claims are refuted."""
    with Hub() as hub:
        gemma.serve(hub, gemma_files)
        environment = {
            "HF_ENDPOINT": hub.url,
            "HF_HOME": str(tmp_path / "home"),
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
        }
        command = [CLI, "verify", "--subject=gemma-2-2b", "-m", "not beyond", f"--out={tmp_path}"]
        _, peak = timed(lambda: run(*command, codes=(1,), **environment), rounds=1, warmup=0)
    assert sum("layer_" in file for file in hub.downloads) == 4
    assert read_record(tmp_path).status == "complete"
    report(peak_gb=peak)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_whole_suite_at_gemmas_size_within_a_t4s_memory(
    gemma_files, timed, report, tmp_path, monkeypatch
):
    """With `engine-parity`, which is the peak. The allocator is held to 14 GB, which leaves a T4 room for CUDA."""
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    torch.cuda.set_per_process_memory_fraction(
        min(1, 14e9 / torch.cuda.get_device_properties(0).total_memory)
    )
    try:
        with online(monkeypatch) as hub:
            gemma.serve(hub, gemma_files)
            timed(
                lambda: main(["verify", "--subject=gemma-2-2b", "-q", "--tb=no", f"--out={tmp_path}"]), 1, 0
            )
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    record = read_record(tmp_path)
    assert (record.status, record.runs[0].claim("engine-parity").verdict) == ("complete", "holds")
    report(peak_gpu_gb=torch.cuda.max_memory_reserved() / 1e9)
