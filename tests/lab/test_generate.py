"""Generated text, against plain transformers with hooks, which runs each whole sequence anew."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import circuit_claims
from circuit_claims import ClaimsError, Edit, NotTested, Patch, Request, Steer, Tokens
from circuit_claims.engine.methods import generation
from circuit_claims.engine.readout.guesses import guess
from tests.kit import tiny
from tests.kit.plain import modules, plain

PROMPT, DONOR, TOKENS = "some text", "other one", 8
LAST, NEURONS, HEAD = len(PROMPT), [3, 5, 8, 13], slice(8, 16)
VECTOR = torch.linspace(-30, 30, tiny.WIDTH)


@pytest.fixture(scope="module", params=["llama", "gpt2"])
def lab(request, tmp_path_factory):
    """Most of its tokens are words, since stray bytes all read alike."""
    folder, words = tmp_path_factory.mktemp("model"), [f"<{i}>" for i in range(2000)]
    tiny.save_model(folder, request.param, words=words, tie_word_embeddings=False)
    return circuit_claims.load(folder, device="cpu")


def greedy(lab, model, prompt, count=TOKENS):
    tokens = [token.id for token in lab.tokens(prompt)]
    for _ in range(count):
        tokens.append(model(torch.tensor([tokens])).logits[0, -1].argmax().item())
    return tokens


def text(lab, tokens):
    new = [*tokens[LAST + 1 :], 1]
    return lab.engine().vocabulary.tokenizer.decode(new[: new.index(1)], clean_up_tokenization_spaces=False)


@pytest.mark.parametrize("kind", ["neurons", "steer", "head"])
def test_edits_that_last_and_edits_that_do_not(lab, kind):
    model, donors = plain(lab.engine()), []
    _, attention_out, mlp_out = modules(model, 1)
    with attention_out.register_forward_pre_hook(lambda _, inputs: donors.append(inputs[0][0].clone())):
        greedy(lab, model, DONOR)
    expected = [text(lab, greedy(lab, model, PROMPT))]
    assert lab.generate(PROMPT, tokens=TOKENS) == expected[0]
    for lasting in (False, True):
        at = slice(LAST, None if lasting else LAST + 1)

        def set_neurons(_, inputs, at=at):
            inputs[0][0, at, NEURONS] = 40

        def steer(_, __, output, at=at):
            output[0, at] += VECTOR

        def patch(_, inputs, at=at):
            inputs[0][0, at, HEAD] = 20 * donors[-1][: inputs[0].shape[1]][at, HEAD]

        edit, register, hook = {
            "neurons": (
                Edit(features=[(1, i) for i in NEURONS], value=40, lasting=lasting),
                mlp_out.register_forward_pre_hook,
                set_neurons,
            ),
            "steer": (Steer(layer=1, vector=VECTOR, lasting=lasting), mlp_out.register_forward_hook, steer),
            "head": (
                Patch(heads=[(1, 1)], donor=DONOR, scale=20, lasting=lasting),
                attention_out.register_forward_pre_hook,
                patch,
            ),
        }[kind]
        with register(hook):
            expected.append(text(lab, greedy(lab, model, PROMPT)))
        assert lab.generate(PROMPT, edit, tokens=TOKENS, attention="free") == expected[-1]
    assert len(set(expected)) == 3


@pytest.mark.parametrize(
    ("tokens", "guessed"),
    [
        ((1, 2, 3), ()),
        ((1, 2, 3, 4, 1), (2, 3)),
        ((1, 2, 3, 9, 2, 4, 1, 2), (3, 9, 2, 4)),
        ((7, 7, 7, 7), (7,) * 5),
        ((55_296, 262_143, 55_296), (262_143, 55_296)),
    ],
)
def test_a_guess_is_what_followed_the_longest_ending_before(tokens, guessed):
    assert guess(tokens, 5) == guessed


@pytest.mark.parametrize(
    "edit",
    [
        Steer(layer=1, vector=VECTOR / 30, lasting=True),
        Patch(heads=[(1, 1)], donor=DONOR, scale=20, lasting=True),
        Edit(features=[(1, i) for i in NEURONS], value=40),
    ],
    ids=["steer", "donor", "once"],
)
def test_right_guesses_save_passes_and_wrong_ones_change_nothing(lab, monkeypatch, edit):
    engine, requests = lab.engine(), [Request(prompt=each, edits=[edit]) for each in (PROMPT, "some more")]
    monkeypatch.setattr(engine.vocabulary, "continuation", lambda tokens: " ".join(map(str, tokens)))

    def written(guessing):
        monkeypatch.setattr(generation, "guess", guessing)
        passes = []
        with engine.network.decoder.register_forward_pre_hook(lambda *_: passes.append(1)):
            return [each.text for each in generation.generate(engine, requests, 20)], len(passes)

    texts, passes = written(lambda *_: ())
    prompts = [engine.vocabulary.prompt(request.prompt) for request in requests]
    wholes = [(*prompt, *map(int, text.split())) for prompt, text in zip(prompts, texts, strict=True)]

    def right_twice_and_then_wrong(tokens, most):
        [whole] = [each for each in wholes if each[: len(tokens)] == tokens]
        return (*whole[len(tokens) :][:2], 5, 6)[: max(0, most)]

    found, fewer = written(right_twice_and_then_wrong)
    assert found == texts
    assert fewer == passes if isinstance(edit, Patch) else fewer < passes


def test_an_edit_that_would_act_only_at_a_wrong_guess_is_idle(options, monkeypatch):
    lab = circuit_claims.load("planted.toml")
    monkeypatch.setattr(generation, "guess", lambda _, most: lab.engine().vocabulary.encode(" Delhi:")[:most])
    edit = Edit(features=lab.supernode("India"), scale=-2, lasting=True)
    requests = [Request(prompt=prompt, edits=[edit]) for prompt in ("in Leeds:", "in Delhi:")]
    written = generation.generate(lab.engine(), requests, 10)
    assert [each.measurement.idle_edits for each in written] == [(0,), ()]


def test_no_guess_runs_past_the_models_last_position(tmp_path, monkeypatch):
    folder = tiny.save_model(tmp_path / "model", "gpt2", n_positions=16, tie_word_embeddings=False)
    prompt = Tokens(range(70, 80))
    lab = circuit_claims.load(folder, device="cpu")
    tokens = greedy(lab, plain(lab.engine()), prompt, 2)
    assert tokens[-1] != tokens[-2]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": tokens[-1]}))
    monkeypatch.setattr(generation, "guess", lambda _, most: (5,) * most)
    expected = lab.engine().vocabulary.continuation((tokens[-2],))
    assert circuit_claims.load(folder, device="cpu").generate(prompt, tokens=30) == expected


def test_text_stops_at_a_token_that_only_the_generation_config_names(lab):
    tokens = greedy(lab, plain(lab.engine()), PROMPT)
    copy = Path(shutil.copytree(lab.subject.model, "copy"))
    (copy / "generation_config.json").write_text(json.dumps({"eos_token_id": [1, tokens[-2]]}))
    expected = text(lab, tokens[: tokens.index(tokens[-2], LAST + 1)])
    assert circuit_claims.load(copy).generate(PROMPT, tokens=TOKENS) == expected != text(lab, tokens)


@pytest.mark.parametrize(
    ("edits", "tokens", "message"),
    [
        ([], 0, "from 1 to 1,000"),
        ([], 2.5, "whole number"),
        ([5], 5, r"generate\(\) takes a prompt and then edits"),
    ],
)
def test_a_mistake_is_named(options, edits, tokens, message):
    with pytest.raises(ClaimsError, match=message):
        circuit_claims.load("planted.toml").generate("in Delhi:", *edits, tokens=tokens)


def test_text_is_recorded_and_an_idle_edit_shows_nothing(options, run_pytest):
    Path("test_mine.py").write_text(
        "import pytest\nfrom circuit_claims import Edit, Outcome\n"
        "@pytest.mark.claim('text')\n"
        "@pytest.mark.parametrize('group, start', [('India', 'USD'), ('United Kingdom', 'INR')])\n"
        "def test_it(lab, check, group, start):\n"
        "    text = lab.generate('in Delhi:', Edit(features=lab.supernode(group), scale=-2), tokens=3)\n"
        "    check(Outcome(text.startswith(start), 'it starts so', observed=text))\n"
    )
    cases = run_pytest("--claims-subject=planted.toml").cases("text")
    assert [case.holds for case in cases.values()] == [True, None]
    assert "no edit was made" in cases["United Kingdom-INR"].why
    shutil.rmtree("planted-model")
    replayed = run_pytest("--claims-subject=out")
    assert (replayed.record.status, replayed.cases("text")) == ("complete", cases)
    lab = circuit_claims.load("out")
    with pytest.raises(NotTested, match="no such measurement"):
        lab.generate("in Delhi:", Edit(features=lab.supernode("India"), scale=-2), tokens=4)
