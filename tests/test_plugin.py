"""The plugin as a user meets it: known failures, snapshots, checkpoints, own claims, and other projects."""

import json
import shutil
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from circuit_claims.models.checkpoint import Checkpoint
from circuit_claims.record.reading import read_record
from tests.kit import planted


def append(path, text):
    Path(path).write_text(Path(path).read_text() + text)


def run_pytest(*arguments):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


@pytest.mark.parametrize(
    ("flaws", "table", "code"),
    [
        ({"forgets": "Delhi"}, "refuted", 0),
        ({}, "refuted", 1),
        ({"forgets": "Delhi"}, "unstable", 0),
        ({}, "unstable", 0),
        ({}, "untestable", 1),
        ({"forgets": "Delhi"}, "untestable", 1),
    ],
)
def test_exit_zero_means_that_the_cases_agree_with_the_file(verify, tmp_path, flaws, table, code):
    options = planted.build(tmp_path, **flaws)
    append("planted.toml", f'[{table}.planted]\n"baseline[Delhi]" = "a reason"\n')
    done = verify(*options, "-k", "baseline")
    assert done.code == code
    assert done.verdicts()["baseline"] == ("refuted" if flaws else "holds")


def test_accept_makes_the_file_agree_and_keeps_its_comments(verify, cli, tmp_path):
    options = planted.build(tmp_path, forgets="Delhi")
    append("planted.toml", '# mine\n[refuted.planted]\n"baseline[London]" = "no longer"\n')
    assert verify(*options).code == 1
    assert "baseline[London]: holds" in cli("accept", "out", "--subject", "planted.toml").text
    done = verify(*options)
    assert (done.code, done.verdicts()["baseline"]) == (0, "refuted")
    assert "# mine" in Path("planted.toml").read_text()


def test_an_error_is_never_a_known_refutation(verify, options):
    append("planted.toml", '[refuted.planted]\n"baseline[Mumbai]" = "a reason"\n')
    Path("planted-model/model.safetensors").write_bytes(b"junk")
    done = verify(*options, "-k", "baseline and Mumbai")
    assert (done.code, done.record.status, done.verdicts()["baseline"]) == (1, "error", "not-tested")


def test_selection_makes_a_run_partial_and_changes_no_number(verify, options):
    whole, narrow = verify(*options), verify(*options, "-k", "London", out="narrow")
    assert narrow.record.status == "partial"
    assert "holds" not in narrow.verdicts().values()
    assert narrow.cases("swap")["London-India"] == whole.cases("swap")["London-India"]
    assert narrow.record.runs[0].measurements == whole.record.runs[0].measurements


def test_each_model_loads_once(verify, options, tmp_path, monkeypatch):
    loads, load = [], Checkpoint.load
    monkeypatch.setattr(Checkpoint, "load", lambda self, *a: loads.append(self.name) or load(self, *a))
    planted.build(tmp_path, "second")
    Path("two.toml").write_text(Path("study.toml").read_text().replace('name = "planted"', 'name = "two"'))
    assert len(verify(*options, "--subject", "second.toml", "--study", "two.toml").record.runs) == 4
    assert loads == ["planted-model", "second-model"]


def test_junit_xml_has_every_case(verify, tmp_path):
    verify(*planted.build(tmp_path, weak_injection=True), "--junitxml=junit.xml", "-k", "headline")
    assert 'failure message="refuted: headline[Manchester-India]' in Path("junit.xml").read_text()


def snapshots():
    return {path.name: path.read_text() for path in Path("planted.snapshots").rglob("*.json")}


def test_snapshots_lie_beside_the_subject_and_catch_a_change(verify, options, tmp_path):
    done = verify(*options, "-rs")
    assert (done.code, "planted has no snapshots" in done.text) == (0, True)
    assert verify(*options, "--snapshot-update").code == 0
    assert sorted(snapshots()) == ["Delhi.json", "London.json", "Manchester.json", "Mumbai.json"]
    assert "4 passed" in verify(*options, "-k", "snapshot").text
    assert verify(*options, "--dtype", "bfloat16", "-k", "snapshot").code == 0
    planted.build(tmp_path, negation_overshoots=True)
    done = verify(*options, "-k", "snapshot")
    assert (done.code, "refuted: snapshot[Delhi]" in done.text) == (1, True)


@pytest.mark.parametrize("fault", ["corrupt", "refuted"])
def test_a_failed_update_leaves_the_snapshots_as_they_were(verify, options, tmp_path, fault):
    verify(*options, "--snapshot-update")
    before = snapshots()
    planted.build(tmp_path, inert=True)
    if fault == "corrupt":
        Path("planted-model/model.safetensors").write_bytes(b"junk")
    assert verify(*options, "--snapshot-update").code == 1
    assert snapshots() == before


def test_a_sweep_of_checkpoints_inherits_nothing_from_the_base(verify, options, tmp_path):
    planted.build(tmp_path, forgets="Delhi")
    append("planted.toml", '[refuted.planted]\n"baseline[Delhi]" = "a reason"\n')
    shutil.copytree("planted-model", "checkpoint-1", ignore=shutil.ignore_patterns("*token*"))
    planted.build(tmp_path, "better")
    done = verify(
        *options, "--model", "checkpoint-1", "--model", "better-model", "-k", "baseline", figures=True
    )
    assert [done.verdicts(i)["baseline"] for i in range(3)] == ["refuted", "refuted", "holds"]
    assert [done.cases("baseline", i)["Delhi"].known for i in range(3)] == ["refuted", None, None]
    assert done.code == 0
    assert "baseline: refuted: 3 of 4 hold -> holds: 4 of 4; Delhi holds" in done.text
    assert done.record.runs[1].provenance.tokenizer["name"] == "planted-model"
    assert "at each checkpoint" in (done.folder / "report.html").read_text()


def test_a_dictionary_that_no_longer_fits_is_not_a_lost_circuit(verify, options):
    shutil.copytree("planted-model", "rotated")
    weights = load_file("rotated/model.safetensors")
    weights["model.layers.1.mlp.down_proj.weight"] *= -0.2  # the same behaviour, from a flipped direction
    weights["lm_head.weight"][:, planted.TICKER : planted.SPARE] *= -5
    save_file(weights, "rotated/model.safetensors", {"format": "pt"})
    done = verify(*options, "--model", "rotated")
    verdicts = done.verdicts(1)
    assert (verdicts["baseline"], verdicts["dictionary-fits"], verdicts["swap"]) == (
        "holds",
        "refuted",
        "not-tested",
    )
    assert "circuit-claims train" in done.cases("swap", 1)["London-India"].why


def comparable(folder):
    record = json.loads((Path(folder) / "record.json").read_text())
    for run in record["runs"]:
        del run["provenance"]["time"], run["provenance"]["threads"]
    return record


@pytest.fixture
def socket_worker():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, "-u", "-m", "execnet.script.socketserver", address]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
        server.stdout.readline()
        time.sleep(0.2)
        yield address
        server.kill()


@pytest.mark.parametrize("workers", ["local", "socket"])
def test_workers_merge_into_the_serial_record(verify, options, tmp_path, request, workers):
    planted.build(tmp_path, "second", leaks=True)
    both = [*options, "--subject", "second.toml"]
    spread = (
        ["-n", "2"]
        if workers == "local"
        else ["--tx", "popen", "--tx", f"socket={request.getfixturevalue('socket_worker')}//chdir={tmp_path}"]
    )
    assert verify(*both, out="serial").code == verify(*both, *spread, out="spread").code == 1
    assert comparable("spread") == comparable("serial")


OWN = """
import pytest
from circuit_claims import Edit, exceeds
claim = pytest.mark.claim.with_args(subject="planted.toml")

@claim("constant")
@pytest.mark.parametrize("value", [2, 0])
def test_constant(lab, check, value):
    "Setting the features gives INR."
    check(lab.run("at home:", Edit(features=lab.supernode("India"), value=value), answers=["INR"]).predicts("INR"))

@claim("forgetful")
def test_without_a_check(lab, check):
    lab.run("at home:")

@claim("swallowed")
def test_that_catches_its_refutation(check):
    with pytest.raises(AssertionError):
        check(exceeds(0, 1, "zero is above one"))

@claim("crashes")
def test_that_crashes_after_its_check(check):
    check(exceeds(1, 0, "one is above zero"))
    raise KeyError

def test_ordinary():
    assert 1 + 1 == 2
"""


def test_a_users_own_claims_land_in_the_record_and_cannot_pass_by_accident(options):
    Path("test_mine.py").write_text(OWN)
    done = run_pytest("--claims-out=out", "--strict-markers")
    [run] = read_record(Path("out")).runs
    cases = {(claim.id, case.id): case.holds for claim in run.claims for case in claim.cases}
    assert cases == {
        ("constant", "2"): True,
        ("constant", "0"): False,
        ("forgetful", "all"): None,
        ("swallowed", "all"): False,
        ("crashes", "all"): None,
    }
    assert "4 failed, 2 passed" in done.stdout
    assert run.claim("constant").wording in Path("out/report.html").read_text()
    assert run.provenance.command == "pytest test_mine.py --claims-subject=planted.toml"


def test_an_unrelated_project_notices_nothing():
    Path("conftest.py").write_text(
        "def pytest_addoption(parser):\n    parser.addoption('--model')\n    parser.addoption('--device')\n"
    )
    Path("pytest.ini").write_text("[pytest]\nmarkers =\n    gpu\n    claim\n")
    test = """
        import sys, pytest

        @pytest.mark.gpu
        @pytest.mark.claim("insurance")
        def test_theirs(request):
            assert request.config.option.model == "m"
            assert not {"torch", "circuit_claims.lab.lab"} & set(sys.modules)
            with pytest.raises(pytest.FixtureLookupError):
                request.getfixturevalue("check")
    """
    Path("test_theirs.py").write_text(textwrap.dedent(test))
    arguments = ["-m", "gpu", "--model", "m", "--device", "d"]
    ours, without = run_pytest(*arguments), run_pytest(*arguments, "-p", "no:circuit_claims")
    assert ours.returncode == 0
    assert ours.stdout.rpartition(" in ")[0] == without.stdout.rpartition(" in ")[0]
    assert not Path("claim-runs").exists()
