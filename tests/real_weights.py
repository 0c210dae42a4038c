"""The engine against plain transformers on real weights, which it downloads. Run it by name:

pytest tests/real_weights.py
"""

import pytest

from circuit_claims.engine.fast import FastEngine
from circuit_claims.spec.subject import Subject
from tests.kit.plain import assert_equal_with_and_without_edits

PROMPT = "When John and Mary went to the shops, John gave the bag to"


@pytest.fixture(autouse=True)
def _own_folder_and_no_network():
    """Replaces the fixture that keeps other tests from the hub and its cache."""


@pytest.mark.parametrize(
    ("model", "tolerance"), [("openai-community/gpt2", 5e-4), ("EleutherAI/pythia-160m", 2e-3)]
)
def test_answers_and_neuron_edits_equal_plain_transformers(model, tolerance):
    """The tolerances are float32's: plain transformers differs from itself in float64 by 6e-5 and 3e-4."""
    engine = FastEngine(Subject(name="real", model=model))
    expected = assert_equal_with_and_without_edits(engine, PROMPT, "Mary Smith", tolerance, value=20)
    assert abs(expected[-1] - expected[0]) > 10 * tolerance
