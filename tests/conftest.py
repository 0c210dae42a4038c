"""pytest loads this file in a claim run too, so importing it must be cheap and change nothing."""

import os
import subprocess
import sys
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import pytest

from circuit_claims.record.reading import read_record
from circuit_claims.record.schema import Record
from circuit_claims.spec.finding import findings
from circuit_claims.tools.cli import main

QUICKER = [
    "--assert=plain",
    "-pno:logging",
    "-pno:benchmark",
    "-pno:hypothesispytest",
    "-pno:unraisableexception",
]
"""For a pytest run inside a test."""


@pytest.fixture(scope="session", autouse=True)
def _one_thread():
    import torch

    torch.set_num_threads(1)  # on tiny models, threads only wait for each other
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "1")  # for the processes that tests start
        yield


@pytest.fixture(autouse=True)
def _own_folder_and_no_network(tmp_path, monkeypatch):
    """No test writes in the checkout, reads the user's hub cache, or reaches the real hub."""
    from huggingface_hub import constants

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("CIRCUIT_CLAIMS_OFFLINE", "1")
    monkeypatch.setenv("CIRCUIT_CLAIMS_DATA", str(tmp_path / "data-cache"))
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf-home"))
    monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")


@pytest.fixture
def hub(monkeypatch):
    from tests.kit.hub import online

    with online(monkeypatch) as server:
        yield server


@pytest.fixture(scope="session")
def tiny_subject(tmp_path_factory):
    from tests.kit import tiny

    made = {}
    return lambda setup: (
        made.get(setup) or made.setdefault(setup, tiny.subject(tmp_path_factory.mktemp(setup), setup))
    )


@pytest.fixture
def options(tmp_path):
    """The planted model and its study, in this test's folder."""
    from tests.kit import planted

    return planted.build(tmp_path)


@dataclass
class Done:
    code: int
    text: str
    folder: Path | None = None

    @property
    def record(self) -> Record:
        return read_record(self.folder)

    def cases(self, claim, run=0):
        return {case.id: case for case in self._runs()[run].claim(claim).cases}

    def verdicts(self, run=0):
        return {claim.id: claim.verdict for claim in self._runs()[run].claims}

    def _runs(self):
        return _runs_of(self.folder, (self.folder / "record.json").read_bytes())


@lru_cache(maxsize=8)
def _runs_of(folder, _contents):
    """Some records are large, and many tests look into them."""
    return read_record(folder).runs


@pytest.fixture
def cli(capsys):
    """Runs `circuit-claims` in this process."""

    def run(*arguments):
        capsys.readouterr()
        code = main([os.fspath(argument) for argument in arguments])
        text = "".join(capsys.readouterr())
        assert "Traceback" not in text
        assert "INTERNALERROR" not in text
        return Done(code, text)

    return run


@pytest.fixture
def verify(cli, tmp_path, monkeypatch):
    """`circuit-claims verify`, by default on the post's claims alone and without drawing the figures."""
    from circuit_claims.views import figures as drawn
    from circuit_claims.views import report

    def run(*arguments, out="out", marks="not beyond", figures=False):
        with monkeypatch.context() as patch:
            if not figures:
                patch.setattr(
                    report,
                    "draw",
                    lambda r: drawn.Figures([[] for _ in r.runs], {}),
                )
            done = cli("verify", *arguments, "--out", out, "-m", marks, "-q", *QUICKER)
            forget_modules(tmp_path)
        done.folder = tmp_path / out
        return done

    return run


@pytest.fixture
def run_pytest(tmp_path, capsys):
    """pytest as a user runs it on their own project. In this process unless `apart`, to spare importing torch."""

    def run(*arguments, apart=False):
        words = ["-q", "-p", "no:cacheprovider", "--claims-out=out", *map(os.fspath, arguments)]
        if apart:
            done = subprocess.run([sys.executable, "-m", "pytest", *words], capture_output=True, text=True)
            code, text = done.returncode, done.stdout + done.stderr
        else:
            capsys.readouterr()
            code = pytest.main([*words, *QUICKER, "--import-mode=importlib"])
            text = "".join(capsys.readouterr())
            forget_modules(tmp_path)
        assert "INTERNALERROR" not in text
        return Done(code, text, tmp_path / "out")

    return run


def forget_modules(folder):
    """So that the next run in this process imports a test's files, and registers their findings, afresh."""
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(folder)):
            del sys.modules[name]
    findings.cache_clear()
