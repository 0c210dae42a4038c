"""Tests on real weights, which they download. Run it by name:

pytest tests/real_weights.py
"""

import tomllib
from pathlib import Path

import pytest
import tomlkit

from circuit_claims.engine.fast import FastEngine
from circuit_claims.files import SUITE
from circuit_claims.spec.subject import Subject
from tests.kit.plain import assert_equal_with_and_without_edits

PROMPT = "When John and Mary went to the shops, John gave the bag to"


@pytest.fixture(autouse=True)
def _own_folder_and_no_network(tmp_path, monkeypatch):
    """Replaces the fixture that keeps other tests from the hub and its cache."""
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("model", "tolerance"), [("openai-community/gpt2", 5e-4), ("EleutherAI/pythia-160m", 2e-3)]
)
def test_answers_and_neuron_edits_equal_plain_transformers(model, tolerance):
    """The tolerances are float32's: plain transformers differs from itself in float64 by 6e-5 and 3e-4."""
    engine = FastEngine(Subject(name="real", model=model))
    expected = assert_equal_with_and_without_edits(engine, PROMPT, "Mary Smith", tolerance, value=20)
    assert abs(expected[-1] - expected[0]) > 10 * tolerance


def test_other_heads_than_the_papers_refute_its_circuit(verify):
    """The claims that need a model that can do the task, and so cannot be refuted on random weights."""
    study = tomllib.loads((SUITE / "claims/ioi.toml").read_text())
    study["settings"]["sentences"] = dict.fromkeys(
        ["baseline", "knockouts", "head_map", "random_circuits"], 30
    )
    circuit = study["settings"]["circuit"]
    circuit["name movers"]["heads"] += circuit.pop("backup name movers")["heads"]  # no backup is left
    circuit["S-inhibition"]["heads"] = [[7, 0], [7, 1], [8, 0], [8, 1]]
    Path("wrong.toml").write_text(tomlkit.dumps(study))
    verdicts = verify("--study=wrong.toml", "-k", "take_over or task_alone", marks="gpu").verdicts()
    assert (verdicts["heads-take-over"], verdicts["circuit-does-most"]) == ("refuted", "refuted")
