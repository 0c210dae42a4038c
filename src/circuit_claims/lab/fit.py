"""Whether a dictionary still describes a model whose weights have changed since it was trained."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from statistics import fmean
from typing import TYPE_CHECKING, cast

from circuit_claims.errors import Unavailable, Untrusted
from circuit_claims.files import sha256
from circuit_claims.lab.evidence import Evidence, edited_features
from circuit_claims.lab.outcome import Outcome, exceeds
from circuit_claims.lab.source import Source
from circuit_claims.spec.subject import Subject

if TYPE_CHECKING:
    from circuit_claims.engine.fast import FastEngine

GROWTH = 2.0
SLACK = 0.05
"""In each layer, the error may reach GROWTH times the base model's, plus this."""
_PROMPTS = 32
_POOLED = "reconstruction"
"""What records of format 1 and 2 hold: one error for all layers."""


def _layers_used(evidence: Evidence) -> Iterator[int]:
    watched = (watch.features for setting in evidence.settings() for watch in setting.watch)
    return (layer for layer, _ in chain(edited_features(evidence), *watched))


def _prompts_used(evidence: Evidence) -> Iterator[str]:
    return chain(
        (each.prompt for each in evidence.settings()), *(each.query.prompts for each in evidence.used)
    )


def _prompts(lab: Source) -> Sequence[str]:
    """The study's; or where it has none, those of the current case."""
    return lab.study.prompts or sorted(lab.evidence.gather(_prompts_used))[:_PROMPTS]


def _errors(
    lab: Source, subject: Subject, prompts: Sequence[str], layers: Collection[int]
) -> dict[int, float]:
    """By layer. They are noted prompt by prompt, so that the base model need not be loaded again."""
    notes, weights = lab.engines.notes, (subject.model, subject.transcoders, subject.dtype)
    for layer in layers:
        if missing := [prompt for prompt in prompts if (weights, prompt, layer) not in notes]:
            engine = cast("FastEngine", lab.engine("fast", subject=subject))
            errors = engine.reconstruction_errors(missing, [layer])
            notes |= {(weights, prompt, layer): each for prompt, each in zip(missing, errors, strict=True)}
    return {layer: round(fmean(notes[weights, prompt, layer] for prompt in prompts), 4) for layer in layers}


def fits(lab: Source, layers: Collection[int] = ()) -> Outcome:
    """In the worst of these layers, which are by default the supernodes'."""
    layers, prompts = sorted(layers or lab.subject.layers), _prompts(lab)
    if not (layers and prompts):
        raise Unavailable("there are no features or no prompts on which to check the dictionary")
    base = lab.subject.model_copy(update={"model": lab.subject.base or lab.subject.model, "base": None})

    def measure() -> dict[str, float]:
        before, here = (_errors(lab, subject, prompts, layers) for subject in (base, lab.subject))
        worst = max(layers, key=lambda layer: here[layer] - GROWTH * before[layer])
        return {"base": before[worst], "here": here[worst], "layer": worst}

    is_pooled = lab.replay and _POOLED in lab.replay.derived
    errors = lab.derive(_POOLED if is_pooled else f"fit of {layers} on {sha256(repr(prompts))[:16]}", measure)
    rule = f"in each layer, the relative squared error is under {GROWTH:g} times the base model's, plus {SLACK:g}"
    where = f" in layer {errors['layer']}" if "layer" in errors else ""
    observed = f"error {errors['here']:.3f}{where}, against {errors['base']:.3f} on the base model"
    outcome = exceeds(GROWTH * errors["base"] + SLACK, errors["here"], rule, observed, relative=True)
    return outcome.showing(base=errors["base"], here=errors["here"])


def require_fit(lab: Source, otherwise: Collection[int]) -> None:
    """Of the layers that the current case used; or if it shows none, of `otherwise`.

    On weights that the dictionary no longer fits, neither a pass nor a failure is about the circuit.
    """
    if not lab.subject.transcoders or not (lab.subject.base or lab.engines.has_checkpoints):
        return
    if not (layers := lab.evidence.gather(_layers_used) or otherwise):
        return
    if not lab.subject.base:  # while the base model is loaded
        if not lab.replayed and lab.options.engine == "fast" and (prompts := _prompts(lab)):
            lab.once((require_fit, *layers, *prompts), lambda: _errors(lab, lab.subject, prompts, layers))
        return
    with suppress(*[Unavailable] * lab.replayed):  # a replay keeps any doubt that its source had
        if not (outcome := fits(lab, layers)):
            raise Untrusted(
                f"the dictionary no longer fits these weights ({outcome.observed}), which is not a lost circuit. "
                "Make one that does with `circuit-claims train --model`, then run `discover`"
            )
