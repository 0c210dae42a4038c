"""Things that go wrong. None may give a verdict, a traceback (the `cli` fixture checks) or a damaged file."""

import errno
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from circuit_claims.models.checkpoint import Checkpoint
from circuit_claims.plugin.runner import Runner
from circuit_claims.record.reading import read_record
from tests.kit import tiny
from tests.kit.hub import set_offline

WEIGHTS, LAYER = "planted-model/model.safetensors", "planted-transcoders/layer_1.safetensors"


def assert_untested(done, message):
    assert message in done.text
    assert (done.code, done.record.status) == (1, "error")
    assert set(done.verdicts().values()) == {"not-tested"}
    assert " 1 error" in done.text or "\n1 error" in done.text


def replace(path, old, new):
    assert old in Path(path).read_text()
    Path(path).write_text(Path(path).read_text().replace(old, new))


@pytest.fixture
def hosted(options, hub, tmp_path):
    for part in ("model", "transcoders"):
        hub.serve(f"owner/{part}", tmp_path / f"planted-{part}")
        replace("planted.toml", f"planted-{part}", f"owner/{part}")
    return options


@pytest.mark.parametrize(
    ("file", "fault", "message"),
    [
        ("*", 401, "Accept its licence"),
        ("model.safetensors", "narrow token", "enable access to public gated repositories"),
        ("layer_1.safetensors", 404, "has no layer_1.safetensors"),
        ("model.safetensors", 500, "HTTP 500"),
        ("model.safetensors", "truncated", "download of model.safetensors failed"),
        ("model.safetensors", "dropped", "download of model.safetensors failed"),
    ],
)
def test_a_failing_hub_is_explained_and_the_next_run_recovers(verify, hosted, hub, file, fault, message):
    hub.faults[file] = fault
    assert_untested(verify(*hosted), message)
    hub.faults.clear()
    done = verify(*hosted)
    assert (done.code, done.record.runs[0].provenance.model["revision"]) == (0, "a" * 40)


@pytest.mark.parametrize("warm", [True, False])
def test_offline_needs_a_warm_cache(verify, hosted, monkeypatch, warm):
    if warm:
        verify(*hosted)
    set_offline(monkeypatch, True)
    done = verify(*hosted)
    if warm:
        assert done.code == 0
    else:
        assert_untested(done, "is not cached")


def test_other_subjects_still_run(verify, options):
    Path("broken.toml").write_text(Path("planted.toml").read_text().replace("planted-model", "./nowhere"))
    done = verify("--subject", "broken.toml", *options)
    assert (done.code, done.verdicts(0)["swap"], done.verdicts(1)["swap"]) == (1, "not-tested", "holds")


def tensors(path, change):
    def apply():
        loaded = load_file(path)
        change(loaded)
        save_file(loaded, path, {"format": "pt"})

    return apply


def pickled():
    torch.save(load_file(WEIGHTS) | {"made": Path("here")}, "planted-model/pytorch_model.bin")
    Path(WEIGHTS).unlink()


def remote_code(file, auto_map):
    """In an architecture that is supported, so that nothing but the code is a reason to refuse it."""

    def apply():
        Path("planted-model/own.py").write_text(f"open({str(Path('ran').resolve())!r}, 'w')")
        path = Path("planted-model", file)
        path.write_text(json.dumps(json.loads(path.read_text()) | {"auto_map": auto_map}))

    return apply


def escaping_index():
    shutil.move(WEIGHTS, "elsewhere.safetensors")
    Path(f"{WEIGHTS}.index.json").write_text(json.dumps({"weight_map": {"a": "../elsewhere.safetensors"}}))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda: os.truncate(WEIGHTS, 2000), "weights are corrupt"),
        (lambda: os.truncate(LAYER, 900), "layer_1.safetensors is corrupt"),
        (lambda: os.truncate("planted-model/tokenizer.json", 90), "tokenizer is corrupt"),
        (lambda: os.truncate("planted-model/config.json", 30), "planted-model/config.json"),
        (tensors(WEIGHTS, lambda t: t.pop("model.norm.weight")), "1 missing, such as model.norm.weight"),
        (tensors(WEIGHTS, lambda t: t["lm_head.weight"][3].fill_(torch.nan)), "NaN"),
        (tensors(LAYER, lambda t: t.pop("W_dec")), "has no tensor W_dec"),
        (tensors(LAYER, lambda t: t["W_enc"][1].fill_(torch.nan)), "holds NaN"),
        (tensors(LAYER, lambda t: t.update(W_dec=t["W_dec"][:, :5].contiguous())), "width 5"),
        (pickled, "needs more than torch's weights_only allows"),
        (remote_code("config.json", {"AutoConfig": "own.Config"}), "the model's own code"),
        (remote_code("config.json", {"AutoModelForCausalLM": "own.Model"}), "the model's own code"),
        (
            remote_code("tokenizer_config.json", {"AutoTokenizer": [None, "own.T"]}),
            "the tokenizer's own code",
        ),
        (
            lambda: replace("planted-model/config.json", '"llama"', '"mamba"'),
            "has no shape that the engine knows",
        ),
        (lambda: Path("planted-transcoders/config.yaml").unlink(), "holds no dictionary that is known here"),
        (escaping_index, "names a file outside itself"),
        (
            lambda: replace("planted-transcoders/config.yaml", "mlp.hook_in", "hook_z"),
            "hook 'hook_z' is not supported",
        ),
        (lambda: tiny.save_model(Path("planted-model"), "llama"), "made for a model with 2 layers"),
        (lambda: replace("planted.toml", "[1, 3]", "[1, 16]"), "supernodes: feature [1, 16] is out of range"),
        (
            lambda: replace("planted.toml", "[supernodes]", 'features_of = "a/b@c"\n[supernodes]'),
            "ids belong to a/b@c",
        ),
        (lambda: replace("planted.toml", "India", "india"), "did you mean 'india'"),
    ],
)
def test_damaged_or_mismatched_files_are_named(verify, options, damage, message):
    damage()
    assert_untested(verify(*options), message)
    assert not Path("ran").exists()


def test_float16_overflow_is_an_error(verify, options):
    tensors(WEIGHTS, lambda t: t["model.layers.1.mlp.up_proj.weight"].mul_(1e5))()
    assert_untested(verify(*options, "--dtype", "float16"), "In float16 this is overflow")


@pytest.mark.parametrize("device", ["cuda:99", "tpu", "meta"])
def test_a_device_that_is_not_there(verify, options, device):
    assert_untested(verify(*options, "--device", device), f"device {device!r} is not available")


def test_weights_that_do_not_fit(verify, options, monkeypatch):
    def load(*_, **__):
        raise RuntimeError("DefaultCPUAllocator: can't allocate memory")

    monkeypatch.setattr("circuit_claims.models.weights.fill", load)
    assert_untested(verify(*options), "needs about")


def test_a_folder_that_cannot_be_written_stops_the_run_before_it_loads(verify, options, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.delattr(Checkpoint, "load")
    monkeypatch.setattr(tempfile, "TemporaryFile", refuse)
    done = verify(*options, "--capture=sys")
    assert (done.code, "Read-only file system: choose another --out" in done.text) == (4, True)


def test_a_disk_that_fills_up_damages_nothing_and_the_record_is_kept_elsewhere(
    verify, options, tmp_path, monkeypatch
):
    first, replace_file = verify(*options).record, Path.replace

    def full(self, target):
        if "out" in target.parts:
            raise OSError(errno.ENOSPC, "No space left on device")
        return replace_file(self, target)

    monkeypatch.setattr(Path, "replace", full)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    done = verify(*options)
    assert (done.code, done.record) == (1, first)
    assert "No space left" in done.text
    assert read_record(next(tmp_path.glob("circuit-claims-*"))).status == "complete"
    assert not list(Path("out").rglob("*.tmp"))


def test_ctrl_c_leaves_a_valid_partial_record(verify, options, monkeypatch):
    check = Runner.check

    def interrupt(self, outcome):
        if "fires" in self._item.name and "London" in self._item.name:
            raise KeyboardInterrupt
        check(self, outcome)

    monkeypatch.setattr(Runner, "check", interrupt)
    done = verify(*options)
    assert (done.code, done.record.status) == (2, "partial")
    assert (done.verdicts()["baseline"], done.verdicts()["fires"]) == ("holds", "not-tested")


def test_a_killed_worker_leaves_its_claim_untested(options):
    Path("killer.py").write_text(
        "import os\ndef pytest_runtest_call(item):\n    if 'fires' in item.name and 'London' in item.name:\n        os._exit(9)\n"
    )
    command = [
        Path(sys.executable).with_name("circuit-claims"),
        "verify",
        *options,
        "--out=out",
        "-mnot beyond",
        "-n1",
        "-pkiller",
        "--max-worker-restart=1",
    ]
    done = subprocess.run(
        command,
        env=os.environ | {"PYTHONPATH": str(Path.cwd())},
        capture_output=True,
        check=False,
        timeout=200,
    )
    record = read_record(Path("out"))
    assert (done.returncode, record.status, record.runs[0].claim("fires").verdict) == (
        1,
        "partial",
        "not-tested",
    )
    assert len({m.key for m in record.runs[0].measurements}) == len(record.runs[0].measurements)
