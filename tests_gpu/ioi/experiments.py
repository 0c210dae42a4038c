"""What is measured on the sentences. Each experiment is one batch, and gives a number for each sentence."""

import random
from itertools import chain, product

import numpy as np

from circuit_claims import Outcome, Patch, Request, Site, Watch, exceeds, require

from .sentences import donors, positions, sentences

LAYERS = HEADS = 12
EVERY_HEAD = list(product(range(LAYERS), range(HEADS)))


def heads(study, group):
    return [tuple(head) for head in study.settings["circuit"][group]["heads"]]


def name(head):
    return "{}.{}".format(*head)


def _require_gpt2s_shape(lab):
    found = lab.shape.layers, lab.shape.heads
    shaped = Outcome(
        found == (LAYERS, HEADS), "12 layers of 12 heads", observed="{} layers of {}".format(*found)
    )
    require(shaped, "the paper numbers the heads of GPT-2 small, and this model has", whole_claim=True)


def _request(sentence, *edits, watch=()):
    return Request(prompt=sentence.prompt, edits=edits, answers=sentence.answers, watch=watch, top=1)


def _differences(lab, chosen, edits=lambda sentence: ()):
    """The logit of IO less that of S."""
    results = lab.measure([_request(sentence, *edits(sentence)) for sentence in chosen])
    return np.array([r.logit_difference(*s.answers) for r, s in zip(results, chosen, strict=True)])


def clean(lab, stimuli, part="baseline", about=None):
    if about:
        return _differences(lab, sentences(stimuli, part, about))
    return _differences(lab, sentences(stimuli, "baseline"))[: stimuli.settings["sentences"][part]]


def io_probability(lab, stimuli):
    chosen = sentences(stimuli, "baseline")
    results = lab.measure([_request(sentence) for sentence in chosen])
    return np.array([r.probability(s.answers[0]) for r, s in zip(results, chosen, strict=True)])


def require_the_task(lab, stimuli):
    """A share of the logit difference means nothing where there is none."""
    preferred = float(np.mean(clean(lab, stimuli) > 0))
    observed = f"it prefers IO on {preferred:.0%} of sentences"
    able = exceeds(preferred, 0.75, "IO is preferred", observed, relative=True)
    require(able, "the model cannot do the task", whole_claim=True)


def attention(lab, stimuli, group, to):
    """From the last token to "io", "s1" or "s2": a row for each sentence, and a column for each head."""
    _require_gpt2s_shape(lab)

    def measure():
        requests = []
        for sentence in sentences(stimuli, "knockouts"):
            at = positions(lab, sentence)
            watch = [
                Watch(name=f"{each} to {token}", heads=heads(lab.study, each), to=at[token])
                for each, token in product(("name movers", "S-inhibition"), ("io", "s1", "s2"))
            ]
            requests.append(_request(sentence, watch=watch))
        return lab.measure(requests)

    return np.array(
        [result.attention(f"{group} to {to}") for result in lab.once(("attention", stimuli), measure)]
    )


def direct_effects(lab, stimuli):
    """What the logit difference loses when a head's path to the logits alone comes from unrelated names.

    A row for each sentence, and a column for each of EVERY_HEAD.
    """
    _require_gpt2s_shape(lab)
    chosen = sentences(stimuli, "head_map")

    def measure():
        prompts, unrelated, answers = zip(*((s.prompt, s.unrelated, s.answers) for s in chosen), strict=True)
        sweep = lab.sweep(
            prompts, heads=EVERY_HEAD, donors=unrelated, answers=answers, direct=True, logprobs=False
        )
        return clean(lab, stimuli, "head_map")[:, None] - sweep.logit_difference()[:, :, 0, 0]

    return lab.once(("direct effects", stimuli), measure)


def path_effects(lab, stimuli, part="head_map", senders=tuple(EVERY_HEAD)):
    """The paper's path patching: as `direct_effects`, but the MLPs after the head respond to the change.

    A row for each sentence, and a column for each sender.
    """
    _require_gpt2s_shape(lab)
    require_the_task(lab, stimuli)
    chosen = sentences(stimuli, part)

    def measure():
        prompts, unrelated, answers = zip(*((s.prompt, s.unrelated, s.answers) for s in chosen), strict=True)
        sweep = lab.sweep(
            prompts,
            heads=senders,
            donors=unrelated,
            answers=answers,
            into=[Site("logits")],
            through_mlps=True,
            logprobs=False,
        )
        return clean(lab, stimuli, part)[:, None] - sweep.logit_difference()[:, :, 0, 0]

    return lab.once(("path effects", stimuli, part, senders), measure)


def _paths(study, edge):
    """The senders and receivers of an edge's heads into "q", "k" and "v", and of all "other heads" into its own input."""
    senders = [head for group in edge["senders"] for head in heads(study, group)]
    receivers = heads(study, edge["receivers"])
    others = [head for head in EVERY_HEAD if head[0] < max(receivers)[0] and head not in senders]
    inputs = {kind: [Site(kind, *head) for head in receivers] for kind in "qkv"}
    return {kind: (senders, inputs[kind]) for kind in inputs} | {
        "other heads": (others, inputs[edge["into"]])
    }


def _along(senders, receivers, **where):
    """A patch for each layer of receivers, since a sender reaches only later layers than its own."""
    for layer in sorted({site.layer for site in receivers}):
        if earlier := [head for head in senders if head[0] < layer]:
            into = [site for site in receivers if site.layer == layer]
            yield Patch(heads=earlier, into=into, through_mlps=True, **where)


def edge_effects(lab, stimuli):
    """By edge and then by path: what each sentence's logit difference loses when that path comes from unrelated names."""
    _require_gpt2s_shape(lab)
    require_the_task(lab, stimuli)
    study, chosen = lab.study, sentences(stimuli, "edges")

    def measure():
        requests, before = {}, clean(lab, stimuli, "edges")
        for label, edge in study.settings["edges"].items():
            at = study.settings["circuit"][edge["senders"][0]]["at"]
            for (path, (senders, into)), s in product(_paths(study, edge).items(), chosen):
                patches = _along(senders, into, donor=s.unrelated, position=positions(lab, s)[at])
                requests.setdefault((label, path), []).append(_request(s, *patches))
        results, effects = iter(lab.measure(chain.from_iterable(requests.values()))), {}
        for label, path in requests:
            after = [next(results).logit_difference(*s.answers) for s in chosen]
            effects.setdefault(label, {})[path] = before - after
        return effects

    return lab.once(("edge effects", stimuli), measure)


def without_name_movers(lab, stimuli):
    _require_gpt2s_shape(lab)
    movers = heads(lab.study, "name movers")
    return _differences(
        lab,
        sentences(stimuli, "knockouts"),
        lambda s: [Patch(heads=movers, donor=donors(stimuli, s.template))],
    )


def circuit(study):
    """The heads that are kept, by the position at which they are."""
    kept = {}
    for group, settings in study.settings["circuit"].items():
        kept.setdefault(settings["at"], []).extend(heads(study, group))
    return kept


def random_circuits(study):
    """Each has as many heads as the paper's at each position."""
    rng, real = random.Random(study.settings["seed"]), circuit(study)
    for _ in range(study.settings["random_circuits"]):
        drawn = iter(rng.sample(EVERY_HEAD, sum(map(len, real.values()))))
        yield {position: [next(drawn) for _ in group] for position, group in real.items()}


def with_only(lab, stimuli, circuits, part):
    """A row for each circuit: the logit differences with all else knocked out. MLPs are left alone."""
    _require_gpt2s_shape(lab)
    grid = list(product(circuits, sentences(stimuli, part)))
    results = lab.measure([_request(s, *_all_but(kept, lab, stimuli, s)) for kept, s in grid])
    differences = [result.logit_difference(*s.answers) for result, (_, s) in zip(results, grid, strict=True)]
    return np.reshape(differences, (len(circuits), -1))


def _all_but(kept, lab, stimuli, sentence):
    at, mean_of = positions(lab, sentence), donors(stimuli, sentence.template)
    outside = [head for head in EVERY_HEAD if not any(head in group for group in kept.values())]
    yield Patch(heads=outside, position=slice(None), donor=mean_of)
    for position, group in kept.items():
        yield Patch(heads=group, position=slice(at[position]), donor=mean_of)
        if position != "last":
            yield Patch(heads=group, position=slice(at[position] + 1, None), donor=mean_of)
