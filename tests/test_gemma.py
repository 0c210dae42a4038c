"""A rehearsal of `gemma-2-2b` against a mock hub, on small random weights under the real names."""

import json
from pathlib import Path

import pytest

import circuit_claims
from circuit_claims.files import SUITE
from circuit_claims.lab.published import Published
from circuit_claims.swap.controls import agreement
from tests.kit import gemma


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gemma")
    gemma.save_transcoders(
        folder / "transcoders", gemma.save_model(folder / "model", **gemma.SMALL).hidden_size
    )
    return folder


@pytest.fixture
def served(hub, files):
    gemma.serve(hub, files)
    return hub


def test_the_whole_suite_runs_on_four_layers_and_random_weights_do_not_pass(verify, served):
    done = verify("--subject", "gemma-2-2b", "--reference", marks="gpu")
    layers = sorted(file for file in served.downloads if "layer_" in file)
    assert layers == [f"mwhanna/gemma-scope-transcoders/layer_{i}.safetensors" for i in (18, 20, 21, 23)]
    [run], verdicts = done.record.runs, done.verdicts()
    assert (done.code, done.record.status) == (1, "complete")
    assert {verdicts[id] for id in ("baseline", "swap", "matches-author", "authors-transcoders")} == {
        "refuted"
    }
    assert verdicts["engine-parity"] == "holds"
    assert "--download-all" in done.cases("beats-shuffled-labels")["all"].why
    assert run.provenance.model == {
        "name": "google/gemma-2-2b",
        "revision": gemma.SUBJECT.model.split("@")[1],
    }
    assert len(run.provenance.prompt_tokens[run.resolved_study.prompt("Mumbai")]) == 11
    assert verify("--subject", "out", out="again", marks="gpu").verdicts() == verdicts


def test_without_access_it_says_so_once_and_downloads_nothing(verify, served):
    served.faults["config.json"] = 401
    done = verify("--subject", "gemma-2-2b", marks="gpu")
    assert all(words in done.text for words in ("Accept its licence", "log in", "--subject smollm2-360m"))
    assert (done.code, set(done.verdicts().values()), served.downloads) == (1, {"not-tested"}, [])


def test_the_posts_link_gives_the_posts_features(cli, served):
    base = "https://www.neuronpedia.org/gemma-2-2b/graph?slug=x&pinnedIds="
    india = base + "27_140117_10,18_12013_10,20_9559_10,20_8828_10,21_607_10,E_5_9,3_-1_10"
    uk = base + '1_1_10&supernodes=[["Great Britain & NI","20_3744_10","18_10922_10","23_5510_10"]]&x=1'
    done = cli(
        "discover",
        "--subject=gemma-2-2b",
        "--from-graph",
        f"India={india}",
        "--from-graph",
        f"united kingdom={uk}",
        "--out=mine.toml",
    )
    found = circuit_claims.load("mine.toml").subject.supernodes
    assert {g: set(fs) for g, fs in found.items()} == {
        g: set(fs) for g, fs in gemma.SUBJECT.supernodes.items()
    }, done.text
    assert (
        "no features for 'India'"
        in cli("discover", "--subject=gemma-2-2b", "--from-graph", uk, "--out=x.toml").text
    )


def changed(city, **changes):
    """The author's figures with one city altered, standing in for a live run."""
    figures = json.loads((SUITE / "claims/published-figures.json").read_text())
    for key, value in changes.items():
        figures["cities"][city][key] = (
            figures["cities"][city][key] | value if isinstance(value, dict) else value
        )
    Path("live.json").write_text(json.dumps(figures))
    lab = circuit_claims.load("gemma-2-2b")
    lab.replay = Published(Path("live.json"))
    lab.once("thresholds", lambda: {"India": [7.0] * 4, "United Kingdom": [7.0] * 3})
    return agreement.matches_author(lab, city)


def test_the_comparison_allows_bfloat16_steps_and_a_feature_at_its_threshold():
    assert changed(
        "London",
        top5_after_swap=[["INR", 0.42], ["USD", 0.371], ["EUR", 0.057], ["USD", 0.018], ["X", 0.009]],
    )
    assert changed("Delhi", activations={"20/9559": 40.25})
    assert not changed("Delhi", activations={"20/9559": 30})
    assert not changed("Delhi", activations={"21/607": 0})
    assert not changed("Delhi", baseline_top=["INR", 0.4])
    assert not changed("Delhi", top_after_negating={"India": "INR"})
    with pytest.raises(circuit_claims.NotTested, match="threshold"):
        changed("Manchester", activations={"20/3744": 0})
