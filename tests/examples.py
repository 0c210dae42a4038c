"""The example notebook and the starter finding, on real weights, which they download. Run it by name:

pytest tests/examples.py
"""

import runpy
from pathlib import Path

import pytest

from circuit_claims.record.reading import read_record
from tests.kit.notebooks import run_notebook


@pytest.fixture(autouse=True)
def _own_folder_and_no_network(tmp_path, monkeypatch):
    """Replaces the fixture that keeps other tests from the hub and its cache."""
    monkeypatch.chdir(tmp_path)


def test_from_a_prompt_to_a_cited_claim(monkeypatch, tmp_path, capfd):
    notebook, values = run_notebook("prompt-to-claim.ipynb", monkeypatch, tmp_path)
    _, clean, _, stream, _, patched, text, *_, replayed = values
    assert (clean.prediction, patched.prediction, text[:3], replayed.prediction) == (
        "GBP",
        "INR",
        "INR",
        "INR",
    )
    assert (stream.logit_difference()[0, [0, -1], :, 0] > 0).tolist() == [[True, False], [False, True]]
    assert notebook["effects"].max() < 0
    assert notebook["heads"] == runpy.run_path("test_country_heads.py")["HEADS"]
    record = read_record(Path("country-heads"))
    assert [case.holds for case in record.runs[0].claim("five-heads").cases] == [True] * 4
    assert record.digest()[:12] in capfd.readouterr().out


def test_the_starter_finding_holds_on_gpt2(cli, run_pytest):
    assert cli("new", "mine").code == 0
    done = run_pytest("mine", "--claims-strict")
    assert (done.code, list(done.verdicts().values())) == (0, ["holds"] * 4)
