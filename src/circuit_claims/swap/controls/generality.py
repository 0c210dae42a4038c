"""The swap away from the post's prompts: other members, other templates, and other questions."""

from contextlib import suppress
from typing import Any

from circuit_claims.errors import NotTested
from circuit_claims.lab.lab import Batch, Lab
from circuit_claims.lab.outcome import Outcome, Result
from circuit_claims.spec.request import Request
from circuit_claims.swap.protocol import Protocol
from circuit_claims.swap.study import Study, fill
from circuit_claims.swap.trial import Side, becomes


def held_out_pairs(study: Study) -> list[tuple[str, str]]:
    return [
        (m, other)
        for own, g in study.groups.items()
        for m in g.held_out
        for other in study.groups
        if other != own
    ]


def neighbour_pairs(study: Study) -> list[tuple[str, str]]:
    return [(neighbour, name) for name, group in study.groups.items() for neighbour in group.neighbours]


def _answers(study: Study, setting: str, group: str) -> tuple[str, ...]:
    kind, _, name = setting.partition(":")
    return study.attributes[name].answers[group] if kind == "attribute" else (study.groups[group].answer,)


def _batch(lab: Lab) -> Batch:
    def build() -> list[Request]:
        p, study, requests = lab.protocol, lab.study, []
        for own, group in study.groups.items():
            for member in group.held_out + group.neighbours:
                requests.append(p.request(member, "clean", (), *study.groups, watch=p.watch(*study.groups)))
            for member, other in held_out_pairs(study):
                if member in group.held_out:
                    requests.append(p.request(member, f"held-out-swap:{other}", p.swap(own, other), other))
        # Another wording takes its donors in that wording. Another question takes the post's own injection,
        # since features that are silent on that question would make it no edit at all.
        settings = {
            f"template:{n}": (t, Protocol(study.varied(template=t), lab.subject))
            for n, t in study.templates.items()
        }
        settings |= {f"attribute:{name}": (a.template, p) for name, a in study.attributes.items()}
        for setting, (template, protocol) in settings.items():
            for member, other in study.pairs:
                own = study.members[member]
                options: dict[str, Any] = {
                    "prompt": fill(template, member),
                    "answers": _answers(study, setting, other),
                }
                for kind, edits in (("clean", ()), ("swap", protocol.swap(own, other))):
                    requests.append(p.request(member, f"{setting}:{kind}:{other}", edits, **options))
        return requests

    return lab.batch("generality", build)


def clean(lab: Lab, member: str) -> Result:
    return _batch(lab)[member, "clean"]


def held_out_swap(lab: Lab, member: str, other: Side) -> Result:
    return _batch(lab)[member, f"held-out-swap:{other.name}"]


def swaps_on(lab: Lab, setting: str) -> dict[str, Outcome]:
    """Each swap under `template:NAME` or `attribute:NAME`, but for those whose target was there already."""
    outcomes = {}
    for member, other in lab.study.pairs:
        before, after = (_batch(lab)[member, f"{setting}:{kind}:{other}"] for kind in ("clean", "swap"))
        with suppress(NotTested):
            outcomes[f"{member}-{other}"] = becomes(before, after, *_answers(lab.study, setting, other))
    if not outcomes:
        raise NotTested("every clean prompt already gives its target")
    return outcomes


def lies_on_the_path(lab: Lab) -> Outcome:
    def trace() -> dict[str, Any]:
        from circuit_claims.swap.graph import attribute, summarise

        engine: Any = lab.engine("circuit-tracer")
        lab.need_every_layer(engine)
        return summarise(attribute(engine, lab.study, member), engine, lab.study, member)

    member = lab.study.headline or ""
    path = lab.derive("path", trace)
    share, fed = path["answer_from"]["supernode"], path["supernode_from_member"]
    rule = (
        "the supernode raises the answer's first token, and takes a positive input from the member's tokens"
    )
    observed = (
        f"{share:.0%} of the answer's direct input; {fed:.0%} of its own input is from the member's tokens"
    )
    return Outcome(share > 0 and fed > 0, rule, min(share, fed), observed)
