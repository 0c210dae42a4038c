"""What the supernodes must beat: random features, shuffled labels, third groups, and a plain vector."""

import random
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING

from circuit_claims.errors import NotTested
from circuit_claims.lab.lab import Lab
from circuit_claims.lab.outcome import Outcome, Result
from circuit_claims.spec.request import Request
from circuit_claims.swap.protocol import SEED
from circuit_claims.swap.study import Group, Study
from circuit_claims.swap.trial import Trial, becomes, known_margin, trial

if TYPE_CHECKING:
    from circuit_claims.engine.fast import FastEngine
    from circuit_claims.spec.subject import ForStudy
    from circuit_claims.swap.controls.matching import Matcher

DRAWS = 200
TOP_SHARE = 0.05
SHUFFLES = 3


def _matcher(lab: Lab, engine: "FastEngine") -> "Matcher":
    from circuit_claims.swap.controls.matching import Matcher

    return lab.once("matcher", lambda: Matcher(engine, lab.protocol))


def outranks_random(lab: Lab, baseline: Trial, real: Trial) -> Outcome:
    """The supernode's rank among random draws. It was chosen for its effect, so this is no p-value."""
    member, condition = real.measurement.member or "", real.measurement.condition
    batch = lab.generated("random-", lambda engine: _matcher(lab, engine).random_requests(DRAWS))
    draws = list(batch.under(member, f"random-{condition}:").values())
    if len(draws) < DRAWS:
        raise NotTested("too few other features are active here to match the edit in number and layers")
    swapping = condition.startswith("swap")
    answer, sign = (real.injected.answer, 1) if swapping else (real.own.answer, -1)
    effect = sign * known_margin(real, answer)
    effects = sorted((sign * (draw.margin(answer) or 0.0) for draw in draws), reverse=True)
    rank, allowed = 1 + sum(e >= effect for e in effects), int(TOP_SHARE * DRAWS)
    broke = sum(draw.prediction != baseline.prediction for draw in draws)
    reached = sum(draw.predicts(answer).holds for draw in draws) if swapping else None
    observed = f"rank {rank} of {DRAWS + 1}; {broke} draws changed the answer"
    return Outcome(
        rank <= allowed,
        f"by the margin of {answer}, it ranks in the top {allowed} among {DRAWS} matched draws (no p-value)",
        round(effect - effects[allowed - 1], 6),
        observed + (f", and {reached} reached {answer}" if swapping else ""),
    ).showing(
        rank=rank,
        broke=broke,
        reached=reached,
        distinct=len({draw.measurement.edits for draw in draws}),
        effect=effect,
        effects=[round(e, 2) for e in effects],
    )


def mean_difference(lab: Lab, swap: Trial) -> Result:
    batch = lab.generated("mean-difference:", lambda engine: _matcher(lab, engine).mean_difference_requests())
    return batch[swap.measurement.member or "", f"mean-difference:{swap.injected.name}"]


def _discover(lab: Lab, engine: "FastEngine", study: Study) -> "ForStudy":
    from circuit_claims.swap.discover import Settings, discover

    lab.need_every_layer(engine)
    return discover(engine, study, Settings(features=max(8, *map(len, lab.subject.supernodes.values()))))


def swaps_with_shuffled_labels(lab: Lab) -> tuple[int, list[int]]:
    """How many swaps work with the real supernodes, and with those found after each shuffle."""

    def build(engine: "FastEngine") -> list[Request]:
        from circuit_claims.swap.discover import looked_at

        p, requests, members = lab.protocol, [], looked_at(lab.study)
        for shuffle in range(SHUFFLES):
            # Dealt out like cards, so that no shuffle comes close to the true labels.
            rng = random.Random(SEED + shuffle)
            deck = [m for names in members.values() for m in rng.sample(names, len(names))]
            groups = {
                name: Group(answer=lab.study.groups[name].answer, members=hand, discovery=hand)
                for i, name in enumerate(members)
                for hand in [tuple(deck[i :: len(members)])]
            }
            found = _discover(lab, engine, lab.study.varied(groups=groups, donors={})).supernodes
            for member, other in lab.study.pairs:
                own = lab.study.members[member]
                edits = p.negation(own, of=found[own]) + p.injection(other, of=found[other])
                requests.append(p.request(member, f"shuffled:{shuffle}:{other}", edits, other))
        return requests

    batch = lab.generated("shuffled:", build)
    counts = [0] * (1 + SHUFFLES)
    for member, other in lab.study.pairs:
        results = [
            trial(lab, member, "swap", other),
            *(batch[member, f"shuffled:{i}:{other}"] for i in range(SHUFFLES)),
        ]
        with suppress(NotTested):
            for i, result in enumerate(results):
                counts[i] += becomes(trial(lab, member), result, lab.study.groups[other].answer).holds
    return counts[0], counts[1:]


def outsider_swaps(lab: Lab, member: str) -> Mapping[str, Result]:
    """By outsider: the member with its own supernode negated, and the outsider's injected."""

    def build(engine: "FastEngine") -> list[Request]:
        p, outsiders = lab.protocol, lab.study.outsiders
        groups = {
            n: Group(answer=o.answer, members=o.discovery, discovery=o.discovery)
            for n, o in outsiders.items()
        }
        if len(groups) == 1:
            groups |= lab.study.groups
        found = _discover(lab, engine, lab.study.varied(groups=groups, donors={}, choose_donors=True))
        injections = {
            name: p.injection(name, of=found.supernodes[name], donor=found.donors[name]) for name in outsiders
        }
        return [
            p.request(member, f"outsider:{name}", p.negation(own) + injection, *lab.study.groups)
            for member, own in lab.study.members.items()
            for name, injection in injections.items()
            if injection
        ]

    if not (results := lab.generated("outsider:", build).under(member, "outsider:")):
        raise NotTested("`discover` found no features for any outsider")
    return results
