"""`discover`, on planted models whose circuit is known."""

import html
import tomllib
from pathlib import Path

import pytest
import tomlkit
from safetensors.torch import load_file, save_file

from circuit_claims.spec.subject import ForStudy, Placement, Quality, Subject
from circuit_claims.swap.experiment import position_of
from circuit_claims.swap.study import SwapStudy
from tests.kit import planted

SOURCE = ["--study=study.toml", "--model=planted-model", "--transcoders=planted-transcoders"]


def read(path):
    return tomllib.loads(Path(path).read_text())


def write_study(prefix="", **keys):
    """With three discovery members a group, so that one is left out."""
    groups = {
        name: {"answer": prefix + planted.TICKERS[name], "members": cities[:2], "discovery": cities[2:]}
        for name, cities in list(planted.CITIES.items())[:2]
    }
    Path("study.toml").write_text(tomlkit.dumps({"template": "in {}:", "groups": groups} | keys))


def test_discover_finds_the_planted_features_without_seeing_a_tested_member(
    cli, verify, options, monkeypatch
):
    from circuit_claims.models.tokens import Vocabulary

    # The strongest of India's selective features writes nothing that the answer reads, so only edits tell.
    tensors = load_file("planted-transcoders/layer_1.safetensors")
    tensors["W_enc"][6], tensors["W_dec"][6] = (
        9 * tensors["W_enc"][0],
        tensors["W_dec"][0].roll(planted.SPARE),
    )
    tensors["W_dec"][6, planted.TICKER] = -0.05
    save_file(tensors, "planted-transcoders/layer_1.safetensors")
    with monkeypatch.context() as patch:
        prompts, prompt = set(), Vocabulary.prompt
        patch.setattr(Vocabulary, "prompt", lambda self, text: prompts.add(text) or prompt(self, text))
        assert cli("discover", *SOURCE, "--out=new/found.toml").code == 0
    assert prompts == {f"in {city}:" for city in ("Pune", "Jaipur", "Leeds", "Glasgow")}
    assert tomllib.loads(Path("new/found.toml").read_text())["supernodes"] == planted.SUPERNODES
    assert verify("--study=study.toml", "--subject=new/found.toml").code == 0
    assert "does not exist yet" in cli("discover", *SOURCE, "--out=new/found.toml").text


def test_a_study_with_no_discovery_members_is_split_and_the_record_says_so(cli, verify, options):
    groups = {
        name: {"answer": g["answer"], "members": g["members"]} for name, g in planted.STUDY["groups"].items()
    }
    Path("study.toml").write_text(tomlkit.dumps({"template": "in {}:", "groups": groups}))
    cli("discover", *SOURCE, "--out=found.toml")
    cases = verify("--study=study.toml", "--subject=found.toml").cases("fires")
    assert [id for id, case in cases.items() if "seen" in case.marks] == ["Mumbai", "London"]


def test_contrasts_rule_out_features_that_fire_on_them(cli, tmp_path):
    planted.build(tmp_path, lahore_is_indian=True)
    groups = {name: g | {"neighbours": []} for name, g in planted.STUDY["groups"].items()}
    Path("study.toml").write_text(tomlkit.dumps(planted.STUDY | {"groups": groups, "contrasts": ["Lahore"]}))
    cli("discover", *SOURCE, "--out=loose.toml")
    assert read("loose.toml")["supernodes"]["India"]
    assert "India: no selective feature" in cli("discover", *SOURCE, "--contrasts", "--out=found.toml").text


def test_with_no_transcoders_neurons_are_the_features_under_their_own_rule(cli, verify, options):
    assert "India: 1/0\nUnited Kingdom: 1/1" in cli("discover", *SOURCE[:2], "--out=neurons.toml").text
    done = verify("--study=study.toml", "--subject=neurons.toml")
    assert [id for id, verdict in done.verdicts().items() if verdict != "holds"] == ["snapshot"]
    assert "a different rule" in done.cases("selective")["London-India"].rule


def test_it_reports_its_quality_on_members_that_it_did_not_train_on(cli, options, monkeypatch):
    from circuit_claims.swap.search.mask import Trainer

    write_study()
    trained, rehearse = set(), Trainer._rehearsal
    monkeypatch.setattr(
        Trainer,
        "_rehearsal",
        lambda self, swaps: trained.update(s.member for s in swaps) or rehearse(self, swaps),
    )
    done = cli("discover", *SOURCE, "--out=found.toml")
    assert "6 of 6 discovery members" in done.text
    assert "2 of 2 swaps work (100%), on 2 members left out" in done.text
    found = read("found.toml")
    assert (found["edit"], found["search"]["left_out"]) == ({"at": "last"}, ["Jaipur", "Glasgow"])
    assert trained == {"Pune", "Indore", "Leeds", "Coventry"} >= set(found["donors"].values())
    assert "warning" not in done.text


@pytest.mark.parametrize(
    ("flaws", "prefix", "edit", "caveat"),
    [
        ({"recalled": True}, "", {"at": "member"}, "acts at the member's last token"),
        ({"prefixed": True}, "$", {"at": "last", "lasting": True}, "lasts through the answer"),
    ],
)
def test_it_chooses_the_edit_that_works_and_every_view_says_so(
    cli, verify, tmp_path, flaws, prefix, edit, caveat
):
    planted.build(tmp_path, **flaws)
    write_study(prefix)
    assert caveat in cli("discover", *SOURCE[:2], "--out=found.toml").text
    assert read("found.toml")["edit"] == edit
    done = verify("--study=study.toml", "--subject=found.toml", marks="gpu", figures=True)
    verdicts = done.verdicts()
    for claim in ("fires", "selective", "swap", "beats-shuffled-labels", "every-donor"):
        assert verdicts[claim] == "holds", claim
    assert done.record.status == "complete"
    views = done.text, cli("cite", done.folder).text, (done.folder / "report.html").read_text()
    for text in views:
        assert caveat in " ".join(html.unescape(text).split())

    write_study(prefix, edit="post")
    pinned = verify("--study=study.toml", "--subject=found.toml", out="pinned")
    assert pinned.verdicts()["swap"] != "holds"
    assert pinned.record.runs[0].caveats[0].startswith("the features were found for another edit")
    assert "found nothing that works" in cli("discover", *SOURCE[:2], "--out=pinned.toml").text


@pytest.mark.parametrize("flaw", ["inert", "misdirected"])
def test_with_no_such_circuit_it_fails_and_writes_nothing(cli, tmp_path, flaw):
    planted.build(tmp_path, **{flaw: True})
    write_study()
    done = cli("discover", *SOURCE, "--out=found.toml")
    assert (done.code, "found nothing that works" in done.text) == (2, True)
    assert not Path("found.toml").exists()


def test_a_model_that_always_gives_one_answer_cannot_do_the_task(cli, options):
    groups = {
        "India": {"answer": "USD", "members": ["Lahore"], "discovery": ["nowhere"]},
        "United Kingdom": {"answer": "GBP", "members": ["Delhi"], "discovery": ["elsewhere"]},
    }
    write_study(groups=groups)
    done = cli("discover", *SOURCE, "--out=found.toml")
    assert (done.code, "gets only the answers of India right" in done.text) == (2, True)


def test_it_warns_of_an_answer_in_the_template(cli, options):
    write_study(template="GBP, xINR; in {}:")
    text = cli("discover", *SOURCE, "--out=found.toml").text
    assert ("already holds 'GBP'" in text, "holds 'INR'" in text) == (True, False)


def test_shuffled_labels_get_the_same_search_and_no_hint_of_the_true_ones(verify, options, monkeypatch):
    from circuit_claims.swap.search import discover

    write_study()
    hands, train = [], discover._train
    monkeypatch.setattr(discover, "_train", lambda *given: hands.append(given[2]) or train(*given))
    assert verify(*options, "-k", "shuffled", marks="gpu").verdicts()["beats-shuffled-labels"] == "holds"
    assert len(hands) >= 3
    for examples in hands:
        dealt = {*examples.training["India"], *examples.left_out["India"]}
        assert len(dealt) == 3
        assert dealt - set(planted.CITIES["India"])


def test_a_subject_with_no_edit_means_the_posts_and_its_donors_are_ignored():
    study = SwapStudy.model_validate(planted.STUDY)
    old = Subject(name="old", model="m", donors={"India": "Jaipur"})
    new = old.model_copy(update={"edit": Placement(at="last")})
    assert (study.donor("India", old), study.caveats(old)) == ("Mumbai", [])
    assert (study.donor("India", new), study.varied(edit="post").donor("India", new)) == ("Jaipur", "Mumbai")
    assert study.placement(ForStudy()) == Placement(at="last")


def test_a_weak_search_qualifies_the_verdicts():
    weak = Subject(name="weak", model="m", search=Quality(right=6, members=6, worked=2, swaps=4))
    assert SwapStudy.model_validate(planted.STUDY).caveats(weak) == [
        "only 2 of the search's own 4 swaps worked"
    ]


@pytest.mark.parametrize(
    ("template", "member", "text"),
    [("in {}:", "Pune", "Pune"), ("New York, {}: York", "York", ", York"), ("{{a}} {} a", "a", "} a")],
)
def test_a_member_that_the_template_also_holds_is_found_in_its_own_place(template, member, text):
    assert position_of(Placement(at="member"), template, member) == text


def test_a_member_that_the_dictionary_was_trained_on_is_seen(cli, options):
    Path("planted-transcoders/corpus-members.txt").write_text("Delhi\nPune\n")
    cli("discover", *SOURCE, "--out=found.toml")
    assert read("found.toml")["seen"] == ["Delhi"]


def test_only_a_search_may_give_a_feature_to_two_groups():
    shared, search = {"A": [[1, 0]], "B": [[1, 0]]}, Quality(right=1, members=1, worked=1, swaps=1)
    assert ForStudy(supernodes=shared, search=search).supernodes["B"] == ((1, 0),)
    for keys in ({"supernodes": shared}, {"supernodes": {"A": [[1, 0], [1, 0]]}, "search": search}):
        with pytest.raises(ValueError, match="listed 2 times"):
            ForStudy(**keys)


def test_in_a_large_study_what_the_model_does_not_know_is_left_out(cli, verify, options):
    known = {
        name: {"answer": planted.TICKERS[name], "members": cities[:1], "discovery": cities[1:]}
        for name, cities in planted.CITIES.items()
    }
    unknown = {
        name: {"answer": name.upper(), "members": [f"{name}1"], "discovery": [f"{name}2"]}
        for name in "qrstuv"
    }
    write_study(groups=known | unknown, claims=["swap-rate"])
    done = cli("discover", *SOURCE, "--out=found.toml")
    assert "None does in q, r, s, t, u, v" in done.text
    supernodes = read("found.toml")["supernodes"]
    assert all([[1, 2 * i], [1, 2 * i + 1]] == supernodes[name][:2] for i, name in enumerate(known))
    [case] = verify("--study=study.toml", "--subject=found.toml", marks="gpu").cases("swap-rate").values()
    assert case.observed.startswith("100.0% (6/6")
    assert case.untested == [f"{name}1" for name in "qrstuv"]
