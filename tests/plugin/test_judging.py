"""A verdict means what it says, in every view, and does not depend on what else was run."""

import gzip
import html
import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import tomlkit
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from circuit_claims import exceeds
from circuit_claims.files import sha256
from circuit_claims.record.reading import read_record
from tests.kit import planted
from tests.kit.requests import needs_circuit_tracer

HEAD = """
import numpy as np, pytest, torch
from circuit_claims import *
pytestmark = pytest.mark.claim(subject="planted.toml")
"""
SHARED = """
def idle(lab):
    return lab.sweep(["in Pune:"], features=[(1, 2)], scales=[-2], answers=["INR"])

def negated(lab, city):
    return lab.measure([Request(prompt=f"in {city}:", edits=[Edit(features=lab.supernode("India"), scale=-2)], answers=["GBP"])])
"""
SHARING = {
    "idle-sweep": ('exceeds(get("a", lambda: idle(lab)).logprobs.item(), -1, "it stays")', "not-tested"),
    "same-idle-sweep": ('exceeds(1, get("a", lambda: idle(lab)).logprobs.item(), "it stays")', "not-tested"),
    "idle-edit": (
        'exceeds(get("b", lambda: negated(lab, "Leeds"))[0].probability("GBP"), 0.5, "it stays")',
        "not-tested",
    ),
    "nested": (
        'exceeds(get("c", lambda: get("b", lambda: negated(lab, "Leeds"))[0].probability("GBP")), 0.5, "r")',
        "not-tested",
    ),
    "real-edit": (
        'exceeds(0.5, get("d", lambda: negated(lab, "Pune"))[0].probability("GBP"), "it is not GBP")',
        "holds",
    ),
    "no-edit": ('lab.run("in Pune:", answers=["INR"]).predicts("INR")', "holds"),
    "position-0": (
        'lab.run("in Pune:", watch=[Watch(name="w", features=[(1, 0)], position=-6)]).silent("w")',
        "not-tested",
    ),
    "noisy": ('exceeds(mean([-1, 1.1] * 5), 0, "it rises")', "inconclusive"),
    "wrong": ('lab.run("in Pune:", answers=["GBP"]).predicts("GBP")', "refuted"),
}


def claim(id, outcome, keywords="", more=""):
    marker = f'@pytest.mark.claim("{id}"{keywords})'
    return f"\n{marker}\ndef test_{id.replace('-', '_')}(lab, check):\n    {more}\n    check({outcome})\n"


def write(*claims, name="test_mine.py"):
    Path(name).write_text(HEAD + "".join(claims))


def write_sharing(ids, once):
    get = "get = lab.once" if once else "get = lambda key, compute: compute()"
    write(SHARED, *(claim(id, SHARING[id][0], more=get) for id in ids))
    return {id: SHARING[id][1] for id in ids}


def views(done, cli):
    found = done.text, cli("cite", done.folder).text, (done.folder / "report.html").read_text()
    return [" ".join(html.unescape(text).split()) for text in found]


@settings(
    max_examples=8, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
@given(ids=st.permutations(list(SHARING)), count=st.integers(1, len(SHARING)), once=st.booleans())
def test_a_verdict_is_the_same_alone_in_any_order_through_once_and_on_replay(
    options, run_pytest, ids, count, once
):
    expected = write_sharing(ids[:count], once)
    assert run_pytest().verdicts() == expected
    Path("record.json").write_bytes(Path("out/record.json").read_bytes())
    write_sharing(ids[:count][::-1], not once)
    replayed = run_pytest("--claims-subject=record.json")
    assert (replayed.verdicts(), replayed.record.status) == (expected, "complete")


def test_and_under_xdist(options, run_pytest):
    expected = write_sharing(SHARING, once=True)
    assert run_pytest("-n", "2", "--dist=load", apart=True).verdicts() == expected


@pytest.mark.parametrize("ids", [["early", "late"], ["late", "early"], ["late"]])
def test_the_fit_of_each_layer_that_a_case_uses_decides_it(tiny_subject, run_pytest, ids):
    subject = tiny_subject("llama")
    Path("planted.toml").write_text(
        tomlkit.dumps({"model": subject.model, "transcoders": subject.transcoders})
    )
    planted.damage(subject.model, "damaged", {"model.layers.1.mlp.down_proj.weight": 1e-3})
    outcomes = {
        "early": 'exceeds(lab.run("one two", watch=[Watch(name="w", features=[(0, 1)])]).strength("w"), -1, "r")',
        "late": 'exceeds(lab.run("one two", Edit(features=[(1, 1)], value=9), answers=["a"]).probability("a"), 0, "r")',
    }
    write(*(claim(id, outcomes[id]) for id in ids))
    done = run_pytest("--claims-model=damaged")
    assert done.verdicts(1) == {id: {"early": "holds", "late": "not-tested"}[id] for id in ids}
    assert "in layer 1" in done.cases("late", 1)["all"].why


def test_an_estimate_has_one_verdict_and_its_figures_in_every_view(options, run_pytest, cli):
    write(claim("size", 'matches_printed(mean([3, 4] * 10), "3.56", "section 3", within=0.1)'))
    done = run_pytest("-v")
    [case] = done.cases("size").values()
    assert (done.code, done.verdicts(), case.details["size"], case.details["within"]) == (
        1,
        {"size": "inconclusive"},
        20,
        0.1,
    )
    assert case.details["low"] < case.details["value"] == 3.5 < case.details["high"]
    for text in views(done, cli):
        assert ("inconclusive" in text, "not tested" in text.lower()) == (True, False)
        assert all(part in text for part in ("3.50 (95% interval", "n = 20", "3.56, give or take 0.10"))
    assert "size[all]: inconclusive" in cli("accept", "out", "--subject=planted.toml").text
    assert run_pytest().code == 0
    Path("planted.toml").write_text(
        Path("planted.toml").read_text().replace("[inconclusive.", "[untestable.")
    )
    assert run_pytest().code == 0  # where release 0.3 listed it


def test_a_size_on_other_stimuli_is_shown_and_fails_nothing(options, run_pytest, cli):
    write(
        claim("size", 'matches_printed(mean([8, 9] * 10), "3.56", "the paper", same_stimuli=False)'),
        claim("c", "Outcome(True, 'r')"),
    )
    done = run_pytest()
    assert (done.code, done.verdicts()["size"]) == (0, "not-judged")
    terminal, citation, report = views(done, cli)
    assert all("not judged" in text and "the paper has 3.56" in text for text in (terminal, report))
    assert "One claim was measured but not judged." in citation


def test_controls_answer_questions_with_their_rates_and_are_not_tallied(verify, cli, tmp_path):
    done = verify(*planted.build(tmp_path, forgets="Delhi"), "-k", "not setup", marks="gpu")
    terminal, citation, report = views(done, cli)
    for text in (terminal, report):
        assert text.count("?") >= 4
        assert "Is it more than chance? beats-random-negation 3 of 3 (1 case not tested);" in text
        assert "every-donor 6 of 8" in text
        assert "inject-alone 4 of 4 (not judged" in text
    assert not any("controls hold" in text or "controls are" in text for text in (terminal, citation, report))
    assert "selected from" not in citation  # the planted study names no source


def test_a_claim_about_neurons_is_worded_as_its_rule_ran(verify, tmp_path):
    [run] = verify(*planted.build(tmp_path, kind="neurons")).record.runs
    assert "under half" in run.claim("selective").wording


def test_each_gives_a_list_and_an_empty_one_is_not_tested(options, run_pytest):
    write(claim("letters", "Outcome(True, 'r')", ', each=lambda study: "Pune"'))
    done = run_pytest()
    assert (done.code, "give a list of cases" in done.text) == (4, True)
    write(claim("none", "Outcome(True, 'r')", ", each=lambda study: []"), claim("some", "Outcome(True, 'r')"))
    done = run_pytest()
    assert (done.code, done.verdicts()) == (1, {"none": "not-tested", "some": "holds"})


def test_a_run_of_one_of_a_sources_files_is_partial(options, run_pytest, cli):
    for name in ("paper", "other"):
        Path(f"{name}.toml").write_text(f'source = "The {name}"')
    for name, study in (("one", "paper"), ("two", "paper"), ("three", "other")):
        write(
            claim(name, "Outcome(True, 'r')", f', origin="source", study="{study}.toml"'),
            name=f"test_{name}.py",
        )
    assert run_pytest("test_one.py").record.status == "partial"
    assert run_pytest("test_one.py", "test_two.py").record.status == "complete"
    assert "claims selected from The paper" in cli("cite", "out").text


def test_identical_checkpoints_are_said_to_be(verify, cli, options):
    planted.damage("planted-model", "step0", {})
    planted.damage("planted-model", "step512", {"lm_head.weight": 1.001})
    done = verify(*options, "--model=step0", "--model=step512")
    remark = "the weights are identical to those of planted"
    assert [run.caveats for run in done.record.runs] == [[], [remark], []]
    assert all(remark in text for text in [*views(done, cli), cli("compare", "out", "out").text])


def test_a_few_idle_runs_of_a_sweep_are_a_result(options, run_pytest):
    write(claim("map", 'exceeds(1, lab.sweep(["in Pune:"], features=[(1, 0), (1, 2)]).lead.min() * 0, "r")'))
    assert run_pytest().cases("map")["all"].marks == []


def test_numpy_and_torch_values_are_taken_and_anything_else_fails_its_own_case(options, run_pytest):
    showing = "showing(Heatmap(caption='c', rows=np.arange(1), columns=['a'], values=torch.ones(1, 1)), x=np.ones(2))"
    ranked = "list(lab.derive('ranked', lambda: {'b': 2.0, 'a': 1, 1: (2,)}).items())"
    write(
        claim("scalar", "exceeds(lab.derive('s', lambda: np.float32(1.5)), 1, 'r')"),
        claim(
            "array", f"Outcome(np.all(lab.derive('a', lambda: np.ones(2))), 'r', torch.tensor(1.0)).{showing}"
        ),
        claim("as-replayed", f"Outcome({ranked} == [('1', [2]), ('a', 1), ('b', 2)], 'r')"),
        claim("nan", "Outcome(bool(lab.derive('n', lambda: float('nan'))), 'r')"),
        claim("set", "Outcome(True, 'r').showing(x={1})"),
    )
    expected = dict.fromkeys(["scalar", "array", "as-replayed"], "holds") | dict.fromkeys(
        ["nan", "set"], "not-tested"
    )
    done = run_pytest()
    assert (done.verdicts(), done.text.count("cannot go in a record") >= 2) == (expected, True)
    Path("out").rename("first")
    assert run_pytest("--claims-subject=first").verdicts() == expected


def test_a_failure_keeps_its_parts_and_its_whole_docstring(options, run_pytest):
    part = (
        'lab.run("in Pune:", Edit(features=[(1, 0)], scale=3), answers=["GBP"]).predicts("GBP").showing(x=1)'
    )
    write(claim("parts", f'every([{part}], ["Pune"], "all")', more=repr("It is so.\n\nBut mind this.")))
    done = run_pytest("-vv")
    assert all(
        text in done.text for text in ("'in Pune:'", "set 1/0 at position -1 to 3 x clean", "But mind this.")
    )
    assert done.cases("parts")["all"].details == {"parts": {"Pune": {"x": 1}}}
    assert "But mind this." in Path("out/report.html").read_text()


@pytest.mark.skipif(sys.platform == "win32", reason="Windows ends a process without a signal")
def test_sigterm_leaves_a_partial_record(options):
    stop = f"import os; os.kill(os.getpid(), {int(signal.SIGTERM)})"
    write(claim("first", "Outcome(True, 'r')"), claim("second", "Outcome(True, 'r')", more=stop))
    subprocess.run([sys.executable, "-m", "pytest", "--claims-out=out"], capture_output=True, check=False)
    record = read_record(Path("out"))
    assert (record.status, [c.verdict for c in record.runs[0].claims]) == ("partial", ["holds", "not-tested"])


@pytest.mark.parametrize("name", ["record", "ioi"])
def test_a_record_of_format_2_keeps_its_digest_and_its_verdicts_and_replays(verify, name):
    path = Path("old.json")
    path.write_bytes(
        gzip.decompress((Path(__file__).parents[1] / f"data/release-0.3/{name}.json.gz").read_bytes())
    )
    stored, record = json.loads(path.read_bytes()), read_record(path)
    assert (stored["format"], record.digest()) == (2, sha256(path))
    for run, as_stored in zip(record.runs, stored["runs"], strict=True):
        assert len(run.measurements) == len(as_stored["measurements"])
        for each, given_as in zip(run.claims, as_stored["claims"], strict=True):
            was_shown_so = any("inconclusive" in case.get("marks", ()) for case in given_as["cases"])
            assert each.verdict == ("inconclusive" if was_shown_so else given_as["verdict"])
    replayed = verify("--subject=old.json", marks="gpu").record
    assert replayed.status == "complete"
    for now, then in zip(replayed.runs, record.runs, strict=True):
        assert {c.id: c.was or c.verdict for c in now.claims} == {c.id: c.verdict for c in then.claims}


@pytest.mark.parametrize("value", ["1e-5", "mean(np.linspace(4e-6, 8e-6, 50))"])
def test_a_stored_pass_by_rounding_replays_as_inconclusive(options, run_pytest, value):
    write(claim("slight", 'Outcome(True, "it leads", 1e-5)'))
    assert run_pytest().verdicts() == {"slight": "holds"}
    Path("out").rename("stored")
    write(claim("slight", f'exceeds({value}, 0, "it leads")'))
    done = run_pytest("--claims-subject", "stored")
    [replayed] = done.record.runs[0].claims
    assert (replayed.was, replayed.verdict) == ("holds", "inconclusive")
    assert "rounding alone could give a lead of" in " ".join(done.text.split())


LEADS = {
    "slight": 'exceeds(-2.0, -2.07, "it leads")',
    "large-numbers": 'exceeds(100.0, 98.0, "it leads")',
    "among-others": 'every([exceeds(9.0, 1, ""), exceeds(0.3, 0, "")], ["a", "b"], "both lead")',
    "slight-share": 'exceeds(0.51, 0.5, "it is most", relative=True)',
    "whole-numbers": 'exceeds(lab.derive("after", lambda: 129.0), lab.derive("before", lambda: 128.0), "r")',
    "gain-in-a-share": 'exceeds(0.004, 0, "it rises", relative=True)',
    "clear": 'exceeds(-2.0, -3.0, "it leads")',
    "share": 'exceeds(0.8, 0.5, "it is most", relative=True)',
    "estimate": 'exceeds(mean(np.linspace(0.05, 0.15, 50)), 0, "it leads")',
}


@pytest.mark.parametrize(("dtype", "undecided"), [("bfloat16", 6), ("float16", 6), ("float32", 0)])
def test_in_half_precision_a_lead_must_be_beyond_its_rounding(options, run_pytest, dtype, undecided):
    write(*(claim(name, lead) for name, lead in LEADS.items()), claim("behind", 'exceeds(1.0, 1.1, "no")'))
    expected = dict.fromkeys(LEADS, "holds") | dict.fromkeys([*LEADS][:undecided], "inconclusive")
    assert run_pytest("--claims-dtype", dtype).verdicts() == expected | {"behind": "refuted"}
    assert exceeds(0.3, 0, "the run leaves nothing behind").holds


@pytest.mark.parametrize("engine", ["fast", pytest.param("circuit-tracer", marks=needs_circuit_tracer)])
@pytest.mark.parametrize(("scale", "verdict"), [(1, "holds"), (1000, "inconclusive")])
def test_large_logits_widen_that_band_in_a_replay_too(tiny_subject, run_pytest, engine, scale, verdict):
    subject = tiny_subject("llama")
    planted.damage(subject.model, "model", {"model.norm.weight": scale})
    Path("planted.toml").write_text(
        tomlkit.dumps({"model": "./model", "transcoders": subject.transcoders, "dtype": "bfloat16"})
    )
    expected = dict.fromkeys(["clear", "share"], verdict)
    write(*(claim(name, LEADS[name]) for name in expected))
    assert run_pytest("--claims-engine", engine).verdicts() == expected
    Path("out").rename("stored")
    assert run_pytest("--claims-subject", "stored").verdicts() == expected


def test_a_record_without_the_size_of_its_logits_gets_the_widest_band(options, run_pytest):
    write(*(claim(name, 'Outcome(True, "it leads")') for name in ("clear", "vast")))
    assert run_pytest("--claims-dtype", "bfloat16").verdicts() == {"clear": "holds", "vast": "holds"}
    Path("out").rename("stored")
    write(claim("clear", LEADS["clear"]), claim("vast", 'exceeds(-1.0, -10.0, "it leads")'))
    assert run_pytest("--claims-subject", "stored").verdicts() == {"clear": "inconclusive", "vast": "holds"}
