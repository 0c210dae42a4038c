"""Whether a dictionary still describes a model whose weights have changed since it was trained."""

from statistics import fmean
from typing import cast

from circuit_claims.lab.lab import Lab
from circuit_claims.lab.outcome import Outcome, exceeds
from circuit_claims.spec.subject import Subject

GROWTH = 2.0
SLACK = 0.05
"""The error may reach GROWTH times the base model's, plus this."""


def _errors(lab: Lab) -> dict[str, float]:
    from circuit_claims.engine.fast import FastEngine

    prompts = tuple(map(lab.study.prompt, lab.study.members))

    def error(subject: Subject) -> float:
        key = subject.model, subject.transcoders, subject.dtype, prompts, tuple(subject.layers)
        if key not in lab.bench.notes:
            engine = cast(FastEngine, lab.engine("fast", subject=subject))
            lab.bench.notes[key] = round(fmean(engine.reconstruction_errors(prompts, subject.layers)), 4)
        return lab.bench.notes[key]

    base = lab.subject.model_copy(update={"model": lab.subject.base or lab.subject.model, "base": None})
    return {"base": error(base), "here": error(lab.subject)}


def fits(lab: Lab) -> Outcome:
    errors = lab.derive("reconstruction", lambda: _errors(lab))
    rule = f"the relative squared error is under {GROWTH:g} times the base model's, plus {SLACK:g}"
    observed = f"error {errors['here']:.3f}, against {errors['base']:.3f} on the base model"
    return exceeds(GROWTH * errors["base"] + SLACK, errors["here"], rule, observed).showing(**errors)


def misfit(lab: Lab) -> str | None:
    """Why a refutation on these weights would say nothing about the circuit, if that is so."""
    if not (lab.subject.base and lab.subject.transcoders) or (outcome := fits(lab)):
        return None
    return (
        f"the dictionary no longer fits these weights ({outcome.observed}), which is not a lost circuit. "
        "Make one that does with `circuit-claims train --model`, then run `discover`"
    )
