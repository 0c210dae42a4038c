"""Installs the package as a stranger would, and runs SmolLM2's claims from elsewhere: tox -e installed

Slow, and it needs a package index, so a bare `pytest` leaves it out.
"""

import json
import os
import subprocess
import sys
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]


def files(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("pinned", [True, False], ids=["constraints", "unconstrained"])
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_verify_runs_from_any_folder_and_writes_nothing_into_site_packages(tmp_path, source, pinned):
    environment = {key: value for key, value in os.environ.items() if key != "PIP_CONSTRAINT"}
    if source == "wheel":
        subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, ROOT], check=True)
    target = next(tmp_path.glob("*.whl")) if source == "wheel" else f"git+{ROOT.as_uri()}"
    venv.create(tmp_path / "env", with_pip=True)
    constraints = ["-c", ROOT / "constraints.txt"] * pinned
    subprocess.run(
        [tmp_path / "env/bin/pip", "install", "-q", *constraints, target], check=True, env=environment
    )
    work = tmp_path / "work"
    work.mkdir()
    (work / "conftest.py").write_text("raise RuntimeError('not ours')")
    (work / "pytest.ini").write_text("[pytest]\naddopts = --no-such-option")
    before = files(tmp_path / "env/lib")
    command = [
        tmp_path / "env/bin/circuit-claims",
        "verify",
        "--subject",
        "smollm2-360m",
        "--out",
        "out",
        "-qrs",
        "-mnot beyond",
    ]
    done = subprocess.run(command, cwd=work, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "has no snapshots" not in done.stdout
    record = json.loads((work / "out/record.json").read_text())
    assert record["status"] == "complete"
    assert bool(record["runs"][0]["provenance"].get("commit")) == (source == "git")
    assert files(tmp_path / "env/lib") == before
