"""Whether a dictionary still describes a model whose weights have changed since it was trained."""

from collections.abc import Iterator
from itertools import chain
from statistics import fmean
from typing import TYPE_CHECKING, cast

from circuit_claims.errors import Untrusted
from circuit_claims.lab.lab import Lab
from circuit_claims.lab.outcome import Outcome, exceeds
from circuit_claims.spec.request import Edit, Feature, Setting, Watch
from circuit_claims.spec.subject import Subject

if TYPE_CHECKING:
    from circuit_claims.engine.fast import FastEngine

GROWTH = 2.0
SLACK = 0.05
"""The error may reach GROWTH times the base model's, plus this."""
_PROMPTS = 32


def _settings(lab: Lab) -> Iterator[Setting]:
    return chain(lab.measurements, lab.inspected)


def _features_used(lab: Lab) -> Iterator[Feature]:
    measured = (part for m in _settings(lab) for part in (*m.edits, *m.watch))
    for part in chain(measured, *(grid.edits for grid in lab.grids)):
        yield from part.features if isinstance(part, Edit | Watch) else ()
    for grid in lab.grids:
        yield from chain.from_iterable(grid.groups() if grid.features else ())


def _errors(lab: Lab) -> dict[str, float]:
    """On the study's prompts and the supernodes' layers; where there are none, on those measured so far."""
    measured = chain((m.prompt for m in _settings(lab)), *(grid.prompts for grid in lab.grids))
    prompts = lab.study.prompts or tuple(dict.fromkeys(measured))[:_PROMPTS]
    layers = lab.subject.layers or sorted({layer for layer, _ in _features_used(lab)})

    def error(subject: Subject) -> float:
        key, notes = (
            (subject.model, subject.transcoders, subject.dtype, prompts, tuple(layers)),
            lab.engines.notes,
        )
        if key not in notes:
            engine = cast("FastEngine", lab.engine("fast", subject=subject))
            notes[key] = round(fmean(engine.reconstruction_errors(prompts, layers)), 4)
        return notes[key]

    base = lab.subject.model_copy(update={"model": lab.subject.base or lab.subject.model, "base": None})
    return {"base": error(base), "here": error(lab.subject)}


def fits(lab: Lab) -> Outcome:
    errors = lab.derive("reconstruction", lambda: _errors(lab))
    rule = f"the relative squared error is under {GROWTH:g} times the base model's, plus {SLACK:g}"
    observed = f"error {errors['here']:.3f}, against {errors['base']:.3f} on the base model"
    outcome = exceeds(GROWTH * errors["base"] + SLACK, errors["here"], rule, observed)
    return outcome.showing(base=errors["base"], here=errors["here"])


def require_fit(lab: Lab) -> None:
    """On weights that the dictionary no longer fits, neither a pass nor a failure is about the circuit."""
    used_features = any(_features_used(lab))
    if lab.subject.base and lab.subject.transcoders and used_features and not (outcome := fits(lab)):
        raise Untrusted(
            f"the dictionary no longer fits these weights ({outcome.observed}), which is not a lost circuit. "
            "Make one that does with `circuit-claims train --model`, then run `discover`"
        )
