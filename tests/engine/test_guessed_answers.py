"""A few answers' tokens run in the same pass as their prompt, which must change no result."""

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from circuit_claims import Patch, Request, Tokens
from circuit_claims.engine.fast import FastEngine
from circuit_claims.engine.readout import guesses
from circuit_claims.spec.subject import Subject
from tests.kit import tiny
from tests.kit.any_request import any_request
from tests.kit.requests import gap


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    return FastEngine(
        Subject(name="gpt2", model=str(tiny.save_model(tmp_path_factory.mktemp("gpt2"), "gpt2")))
    )


def measured(engine, request, rows=guesses.CHEAP_ROWS):
    """With the number of passes that it took."""
    passes, embeddings = [], engine.network.decoder.get_input_embeddings()
    with (
        pytest.MonkeyPatch.context() as patch,
        embeddings.register_forward_pre_hook(lambda *_: passes.append(1)),
    ):
        patch.setattr(guesses, "CHEAP_ROWS", rows)
        return *engine.measure([request]), len(passes)


@settings(max_examples=15, phases=[Phase.generate])
@given(data=st.data())
def test_any_edits_give_the_same_without_guesses(engine, data):
    request = data.draw(any_request(engine.checkpoint.anatomy))
    edits = [edit.model_copy(update={"lasting": False}) for edit in request.edits]
    request = request.model_copy(update={"edits": tuple(edits)})
    (found, _), (expected, _) = measured(engine, request), measured(engine, request, rows=0)
    assert found.idle_edits == expected.idle_edits
    assert gap(found, expected) < 1e-3


def test_scoring_an_answer_takes_no_pass_of_its_own(engine):
    by_token = FastEngine(engine.subject.model_copy(update={"read": "token"}))
    request = Request(prompt="some text", edits=[Patch(mlp=[1], scale=0)], answers=[Tokens([70, 71, 72])])
    assert [measured(by_token, request, rows)[1] for rows in (guesses.CHEAP_ROWS, 0)] == [1, 2]


def test_no_guess_runs_past_the_last_position(engine):
    prompt = Tokens([70] * (engine.checkpoint.config.max_position_embeddings - 1))
    runs = engine.resolve(requests := [Request(prompt=prompt, answers=[" abc"])])
    assert not guesses.guess_answers(
        engine.reader(), requests, runs, len(engine.vocabulary.prompt(prompt)) + 3
    )
    assert guesses.guess_answers(engine.reader(), requests, runs, len(engine.vocabulary.prompt(prompt)) + 4)
