"""A chat is the text that transformers makes of it, wherever a prompt is taken."""

import json
import shutil
from pathlib import Path

import pytest
import transformers

import circuit_claims
from circuit_claims import ClaimsError, Edit, NotTested, Patch, Request, Steer
from tests.kit import tiny

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role == 'system' %}{{ raise_exception('no system role') }}{% endif %}"
    "[{{ m.role[0] }}]{{ m.content }}{{ eos_token }}{% endfor %}{% if add_generation_prompt %}[a]{% endif %}"
)
ONE, TWO = ([{"role": "user", "content": text}] for text in ("one", "two"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tiny.save_model(tmp_path_factory.mktemp("chat"), "gemma2")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def lab(folder):
    return circuit_claims.load(folder)


def test_a_chat_has_the_tokens_that_transformers_gives_it(lab, folder):
    tokenizer, begun = (
        transformers.AutoTokenizer.from_pretrained(folder),
        {"role": "assistant", "content": "I"},
    )
    for chat, how in [(ONE, "add_generation_prompt"), ([*ONE, begun], "continue_final_message")]:
        expected = tokenizer.apply_chat_template(chat, return_dict=True, **{how: True})["input_ids"]
        assert [token.id for token in lab.tokens(chat)] == expected
    assert lab.text([*ONE, begun]) == "<bos>[u]one<eos>[a]I"


def test_a_chat_stands_wherever_text_does(lab):
    def asked(one, two):
        edits = [
            Edit(features=[(0, 1)], scale=2, donor=two, position=3),
            Patch(heads=[(1, 0)], donor=[two, "plain", one]),
            Steer(layer=2, toward=[one], away=[two]),
        ]
        sweep = lab.sweep([one, two], edits[0], mlp=[1], donors=[two, [one, two]], answers=["a"])
        lab.engine().forget_prefixes()  # so that even the last digits are equal
        results = [
            lab.run(one, *edits),
            *(lab.measure([Request(prompt="a plain", edits=[e])])[0] for e in edits),
        ]
        return sweep.grid, sweep.logprobs.tolist(), [result.measurement for result in results]

    assert asked(ONE, TWO) == asked("<bos>[u]one<eos>[a]", "<bos>[u]two<eos>[a]")


def test_text_that_looks_like_a_chat_is_text(lab):
    typed = json.dumps(ONE, sort_keys=True)
    assert [lab.run(prompt).measurement.prompt for prompt in (ONE, typed)] == [lab.text(ONE), typed]


@pytest.mark.parametrize(
    "stored",
    [
        "{{ strftime_now('%Y-%m-%d') }}",
        [{"name": "tools", "template": "no"}, {"name": "default", "template": "2024-07-26"}],
    ],
)
def test_a_template_in_the_tokenizers_settings_gives_the_same_text_each_day(folder, stored):
    copy = shutil.copytree(folder, "copy", ignore=shutil.ignore_patterns("*.jinja"))
    settings = Path(copy, "tokenizer_config.json")
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"chat_template": stored}))
    assert circuit_claims.load(copy).text(ONE) == "2024-07-26"


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        (ONE[0], "put even a single one in square brackets"),
        ([{"role": "user", "text": "one"}], "each message of a chat is"),
        ([{"role": "system", "content": "one"}], r"refuses these messages \(no system role\)"),
        (["one", "two"], "write text"),
    ],
)
def test_what_is_no_chat_is_refused(lab, prompt, message):
    for ask in (lab.run, lab.tokens, lambda prompt: lab.sweep([prompt], mlp=[0])):
        with pytest.raises(ClaimsError, match=message):
            ask(prompt)


def test_a_model_with_no_template_says_so(options):
    with pytest.raises(ClaimsError, match="has no chat template: give the prompt as text"):
        circuit_claims.load("planted.toml").run(ONE)


def test_a_chat_replays_without_the_model(options, run_pytest):
    Path("planted-model/chat_template.jinja").write_text("in {{ messages[0].content }}:")
    Path("test_mine.py").write_text(
        "import pytest\nfrom circuit_claims import Patch\n"
        "def chat(city):\n    return [{'role': 'user', 'content': city}]\n"
        "@pytest.mark.claim('chat')\n"
        "def test_it(lab, check):\n"
        "    patch = Patch(heads=[(0, 2)], donor=chat('Leeds'))\n"
        "    check(lab.run(chat('Delhi'), patch, answers=['GBP']).predicts('GBP'))\n"
    )
    [measurement] = run_pytest("--claims-subject=planted.toml").record.runs[0].measurements
    assert (measurement.prompt, measurement.edits[0].donor) == ("in Delhi:", "in Leeds:")
    shutil.rmtree("planted-model")
    replayed = run_pytest("--claims-subject=out")
    assert (replayed.record.runs[0].replayed, replayed.verdicts()) == (True, {"chat": "holds"})
    with pytest.raises(NotTested, match="no such measurement"):
        circuit_claims.load("out").run(ONE)


THINKING = (
    "{% for m in messages %}{% generation %}{{ m.content }}{% endgeneration %}{% set seen = true %}{% endfor %}"
    "{% if enable_thinking is defined and enable_thinking is false %}<think></think>{% endif %}{{ eos_token }}"
)


def test_a_templates_options_reach_it_and_the_record(options, run_pytest):
    Path("planted-model/chat_template.jinja").write_text(THINKING)
    off, tokenizer = {"enable_thinking": False}, transformers.AutoTokenizer.from_pretrained("planted-model")
    expected = tokenizer.apply_chat_template(ONE, tokenize=False, **off)
    assert circuit_claims.load("planted-model", chat_options=off).text(ONE) == expected
    assert (
        circuit_claims.load("planted-model").text(ONE) == expected.replace("<think></think>", "") != expected
    )
    Path("mine.toml").write_text(
        "chat_options = {enable_thinking = false}\n" + Path("planted.toml").read_text()
    )
    assert "<think>" not in circuit_claims.load("mine.toml", chat_options={"enable_thinking": True}).text(ONE)
    Path("test_mine.py").write_text(
        "import pytest\n@pytest.mark.claim('chat')\n"
        f"def test_it(lab, check):\n    check(lab.run({ONE}, answers=['GBP']).predicts('GBP'))\n"
    )
    [run] = run_pytest("--claims-subject=mine.toml").record.runs
    assert (run.resolved_subject.chat_options, run.measurements[0].prompt) == (off, expected)
    assert circuit_claims.load("out", chat_options=off).text(ONE) == expected
    with pytest.raises(
        ClaimsError, match="is replayed, so its prompts cannot change: leave out chat_options="
    ):
        circuit_claims.load("out", chat_options={})


@pytest.mark.parametrize(
    ("template", "given", "message"),
    [
        (
            THINKING,
            {"enable_thinkng": False},
            "has no option 'enable_thinkng': did you mean 'enable_thinking'",
        ),
        (THINKING, {"seen": False}, "has no option 'seen': use one of enable_thinking$"),
        (THINKING, {"tokenize": True}, "has no option 'tokenize'"),
        (TEMPLATE, {"add_generation_prompt": False}, "it takes none, so leave it out"),
        (THINKING, {"enable_thinking": print}, "chat_options.enable_thinking"),
    ],
)
def test_an_option_that_the_template_never_reads_is_refused(folder, template, given, message):
    Path(shutil.copytree(folder, "copy"), "chat_template.jinja").write_text(template)
    with pytest.raises(ClaimsError, match=message):
        circuit_claims.load("copy", chat_options=given).text(ONE)
