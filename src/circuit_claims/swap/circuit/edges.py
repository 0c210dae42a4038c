"""The circuit by its edges: those that carry a member to its answer, found by attribution on discovery members."""

import random
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from circuit_claims import (
    SEED,
    Edge,
    Lab,
    Lines,
    NotTested,
    Outcome,
    Request,
    Site,
    Tokens,
    Wiring,
    every,
    exceeds,
    mean,
    ratio,
)
from circuit_claims.swap.cases import MemberAndGroup
from circuit_claims.swap.circuit.question import Question, question
from circuit_claims.swap.circuit.stream import shared_start

KEPT, LEFT = 0.9, 0.1
"""Shares of the logit difference: what the circuit must keep, and what may be left without it."""
ENOUGH = 0.95
"""What it must keep on discovery members, which flatter it, before no more edges are taken."""
MOST = 0.05
"""Of the model's edges, or `FEWEST` if that is more."""
FEWEST, DRAWS, DRAWN = 25, 2, 60
"""The smallest circuit that is tried; how many random ones of each kind; and how many edges the report draws."""
_TRIED_TOGETHER = 5


class _Pairs(NamedTuple):
    """Members that the model gets right, each with a donor of another group: one of as many tokens, if there is one."""

    members: list[str]
    asked: dict[str, Any]
    """As `sweep` and `attribute` take them."""
    clean: list[float]
    """Logit differences."""


def _aligned(lab: Lab, prompt: str, donor: str) -> list[Tokens]:
    """They must match token for token, so the shorter name gets spaces before it."""
    both = [[token.id for token in lab.tokens(each)] for each in (prompt, donor)]
    start, length = shared_start(both), max(map(len, both))
    space = [lab.tokens(" ")[-1].id] if len(both[0]) != len(both[1]) else []
    return [Tokens(ids[:start] + space * (length - len(ids)) + ids[start:]) for ids in both]


def _paired(asked: Question, pairs: Iterable[MemberAndGroup], donors: Iterable[str]) -> _Pairs:
    def is_right(member: str) -> bool:
        return asked.clean(member).predicts(*asked.answers[asked.group_of[member]]).holds

    lab, able, rng = asked.lab, list(filter(is_right, donors)), random.Random(SEED)
    length = {member: len(lab.tokens(asked.prompt(member))) for member in asked.group_of}
    members, aligned, answers = [], [], []
    for member, other in pairs:
        theirs = [each for each in able if asked.group_of[each] == other]
        if theirs and is_right(member):
            donor = rng.choice([each for each in theirs if length[each] == length[member]] or theirs)
            members.append(member)
            aligned.append(_aligned(lab, asked.prompt(member), asked.prompt(donor)))
            answers.append(tuple(asked.answers[asked.group_of[each]][0] for each in (member, donor)))
    prompts, donated = ([pair[side] for pair in aligned] for side in (0, 1))
    results = lab.measure(Request(prompt=p, answers=a, top=1) for p, a in zip(prompts, answers, strict=True))
    clean = [result.logit_difference(*both) for result, both in zip(results, answers, strict=True)]
    return _Pairs(members, {"prompts": prompts, "donors": donated, "answers": answers}, clean)


def _differences(
    lab: Lab, pairs: _Pairs, circuits: Sequence[Sequence[Edge]], complement: bool = False
) -> Any:
    """By circuit and member."""
    sweep = lab.sweep(**pairs.asked, circuits=circuits, complement=complement, logprobs=False)
    return sweep.logit_difference()[:, :, 0, 0].T.astype(float).round(4)


def _rewired(circuit: Sequence[Edge], edges: Sequence[Edge], rng: random.Random) -> list[Edge]:
    """As many edges, among the circuit's own senders and receivers. That is a far stronger rival than any edges."""
    senders, receivers = map(set, zip(*circuit, strict=True))
    return rng.sample([edge for edge in edges if edge[0] in senders and edge[1] in receivers], len(circuit))


def _first_enough(lab: Lab, pairs: _Pairs, circuits: Sequence[Sequence[Edge]]) -> int:
    """The place of the first that keeps enough, or else their number. Several share the runs of prompts and donors."""
    for start in range(0, len(circuits), _TRIED_TOGETHER):
        kept = _differences(lab, pairs, circuits[start : start + _TRIED_TOGETHER]).sum(1)
        if len(enough := np.flatnonzero(kept >= ENOUGH * sum(pairs.clean))):
            return start + int(enough[0])
    return len(circuits)


def _search(lab: Lab, discovery: _Pairs, unseen: _Pairs) -> dict[str, Any]:
    attribution = lab.attribute(**discovery.asked)
    edges, rng, top = attribution.edges, random.Random(SEED), cache(partial(attribution.top, connected=True))
    scores = dict(zip(edges, attribution.scores.tolist(), strict=True))
    sizes = [min(FEWEST, len(edges) // 2)]
    while 2 * sizes[-1] <= MOST * len(edges):
        sizes.append(2 * sizes[-1])
    del sizes[_first_enough(lab, discovery, list(map(top, sizes[:-1]))) + 1 :]
    if not (circuit := top(sizes[-1])):
        raise NotTested("the top edges form no path from the embeddings to the logits")
    anywhere = [rng.sample(edges, len(circuit)) for _ in range(DRAWS)]
    around = [*sizes[-3:-1], *(n * sizes[-1] for n in (1, 2, 4, 8) if n * sizes[-1] <= len(edges))]
    rewired = [_rewired(circuit, edges, rng) for _ in range(DRAWS)]
    kept = _differences(lab, unseen, [*anywhere, *rewired, *map(top, around)])
    curve = kept[2 * DRAWS :]
    return {
        "edges": len(edges),
        "sizes": around,
        "curve": curve,
        "circuit": [[[part for part in site if part is not None] for site in edge] for edge in circuit],
        "scores": [float(f"{scores[edge]:.3g}") for edge in circuit[:DRAWN]],
        "kept": curve[around.index(sizes[-1])],
        "anywhere": kept[:DRAWS],
        "rewired": kept[DRAWS : 2 * DRAWS],
        "without": _differences(lab, unseen, [circuit, anywhere[0]], complement=True),
    }


class _Found(NamedTuple):
    measured: dict[str, Any]
    unseen: _Pairs
    left_out: tuple[str, ...]

    def share(self, differences: Sequence[float]) -> float:
        return sum(differences) / sum(self.unseen.clean)

    def judged(self, outcome: Outcome) -> Outcome:
        return replace(outcome, untested=self.left_out)


def _found(lab: Lab) -> _Found:
    def find() -> _Found:
        asked = question(lab)
        others = [
            MemberAndGroup(m, group)
            for m in asked.discovery
            for group in asked.answers
            if group != asked.group_of[m]
        ]
        discovery, unseen = (
            _paired(asked, others, asked.discovery),
            _paired(asked, asked.unseen, asked.group_of),
        )
        if not (discovery.members and unseen.members):
            words = asked.study.words
            raise NotTested(f"no two {words.members} of different {words.groups} are answered right")
        measured = lab.derive("edges", lambda: _search(lab.scratch(), discovery, unseen))
        left_out = dict.fromkeys(member for member, _ in asked.unseen if member not in unseen.members)
        return _Found(measured, unseen, tuple(left_out))

    return lab.once(_Found, find)


def keep_the_answer(lab: Lab) -> Outcome:
    found = _found(lab)
    measured, unseen, words = found.measured, found.unseen, question(lab).study.words
    sizes, shares = measured["sizes"], [round(found.share(each), 4) for each in measured["curve"]]
    curve = Lines(
        caption=f"The share of the logit difference that the top edges keep, on {words.members} that did not "
        "choose them. With no edge, the model answers as for the donor.",
        x=sizes,
        series={"the top edges": shares, "what is asked": [KEPT] * len(sizes)},
        x_title=f"edges, of {measured['edges']:,}",
        y_title="share kept",
        log_x=True,
    )
    drawn = [(Site(*sender), Site(*receiver)) for sender, receiver in measured["circuit"][:DRAWN]]
    wiring = Wiring(
        caption=f"The strongest {len(drawn)} of the circuit's {len(measured['circuit']):,} edges, from the "
        f"{words.member}'s embeddings up to the answer. A head is layer.head; an edge into keys or values ends at "
        "their own number. Red edges work against the answer.",
        edges=tuple(drawn),
        weights=measured["scores"][: len(drawn)],
    )
    kept = ratio(measured["kept"], unseen.clean, by=unseen.members)
    rule = f"on the other {words.members}, those edges alone keep over {KEPT:.0%} of the logit difference"
    outcome = exceeds(kept, KEPT, rule, f"{len(measured['circuit']):,} of {measured['edges']:,} edges")
    return found.judged(outcome).showing(curve, wiring, edges=len(measured["circuit"]))


def beat_random(lab: Lab) -> Outcome:
    found = _found(lab)
    real, outcomes = np.array(found.measured["kept"]), []
    kinds = {"anywhere": "any edges", "rewired": "rewired"}
    for kind in kinds:
        best = max(found.measured[kind], key=sum)
        observed = f"it keeps {found.share(real.tolist()):z.0%}, and the best of {DRAWS} draws {found.share(best):z.0%}"
        outcomes.append(exceeds(mean(real - best, by=found.unseen.members), 0, "it keeps more", observed))
    rule = "the circuit keeps more than as many edges drawn from the whole model, or among its own senders and receivers"
    shares = {name: round(found.share(max(found.measured[kind], key=sum)), 4) for kind, name in kinds.items()}
    return found.judged(every(outcomes, list(kinds.values()), rule)).showing(random=shares)


def are_needed(lab: Lab) -> Outcome:
    found = _found(lab)
    without, without_random = found.measured["without"]
    rule = f"with those edges taken from the donor, under {LEFT:.0%} of the logit difference is left"
    observed = f"without as many random edges, {found.share(without_random):z.0%} is left"
    return found.judged(
        exceeds(LEFT, ratio(without, found.unseen.clean, by=found.unseen.members), rule, observed)
    )
