"""Swaps between every ordered pair of many groups: how often they work, and for which groups they fail."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from circuit_claims.errors import NotTested
from circuit_claims.lab.lab import Lab
from circuit_claims.lab.outcome import Outcome
from circuit_claims.spec.options import SEED
from circuit_claims.spec.request import Request, Steer
from circuit_claims.swap.experiment import Condition, experiment, label
from circuit_claims.swap.trial import trial

if TYPE_CHECKING:
    from circuit_claims.engine.fast import FastEngine

RESAMPLES = 2000
SHARES = (0.25, 0.5, 0.75, 1.0)
PROBES = 8
MIN_GROUPS = 3


@dataclass(frozen=True)
class Swaps:
    """By source and then target, in the study's order. A confounded swap is tried, and is no success."""

    groups: list[str]
    right: list[int]
    """The groups on all of whose tested members the baseline is right."""
    tried: np.ndarray
    worked: np.ndarray
    confounded: np.ndarray

    @property
    def wrong(self) -> list[str]:
        return [name for i, name in enumerate(self.groups) if i not in self.right]

    def among(self, chosen: Sequence[int]) -> tuple[int, int]:
        cells = np.ix_(chosen, chosen)
        return int(self.worked[cells].sum()), int(self.tried[cells].sum())

    def into(self, target: int) -> float:
        return float(self.worked[self.right, target].sum() / self.tried[self.right, target].sum())


def swaps(lab: Lab) -> Swaps:
    def count() -> Swaps:
        groups = experiment(lab).study.groups
        tried, worked, confounded = np.zeros((3, len(groups), len(groups)), dtype=int)
        right = [i for i, g in enumerate(groups.values()) if all(trial(lab, m).is_right() for m in g.members)]
        for i, (own, group) in enumerate(groups.items()):
            for member in group.members:
                clean, negated = (
                    trial(lab, member).prediction,
                    trial(lab, member, Condition("negate", own)).prediction,
                )
                for j, (other, target) in enumerate(groups.items()):
                    if i != j and clean != target.answer:
                        swap = trial(lab, member, Condition("swap", other))
                        reached = swap.prediction == target.answer and swap.predicts(target.answer).holds
                        tried[i, j] += 1
                        (confounded if negated == target.answer else worked)[i, j] += reached
        return Swaps(list(groups), right, tried, worked, confounded)

    return lab.once("swaps", count)


def _interval(values: ArrayLike) -> list[float]:
    return [round(float(bound), 3) for bound in np.nanpercentile(np.asarray(values), [2.5, 97.5])]


def swap_rate_reaches(lab: Lab, target: float) -> Outcome:
    found = swaps(lab)
    tuned = [i for i in found.right if experiment(lab).study.groups[found.groups[i]].development]
    scored = [i for i in found.right if i not in tuned]
    if len(scored) < MIN_GROUPS:
        raise NotTested(f"the baseline is right for only {len(scored)} groups outside development")
    worked, tried = found.among(scored)
    # Sources and targets are resampled apart: swaps that share either are not independent.
    weights = np.random.default_rng(SEED).multinomial(
        len(scored), [1 / len(scored)] * len(scored), (2, RESAMPLES)
    )
    cells = np.ix_(scored, scored)
    sums = [((weights[0] @ table[cells]) * weights[1]).sum(1) for table in (found.worked, found.tried)]
    low, high = _interval(sums[0] / np.where(sums[1], sums[1], np.nan))
    held_out = sum(not group.development for group in experiment(lab).study.groups.values())
    return Outcome(
        worked >= target * tried,
        f"at least {target:.0%} of swaps give the injected answer, unconfounded, outside development",
        round(worked / tried - target, 6),
        f"{worked / tried:.1%} ({worked}/{tried}; 95% interval {low:.0%} to {high:.0%}), "
        f"over the {len(scored)} of {held_out} groups whose baseline is right",
        untested=tuple(name for name in found.wrong if not experiment(lab).study.groups[name].development),
    ).showing(
        interval=[low, high],
        confounded=int(found.confounded[cells].sum()),
        development=list(found.among(tuned)) if tuned else None,
        every_pair=list(found.among(range(len(found.groups)))),
        groups=found.groups,
        right=found.right,
        worked=found.worked.tolist(),
        tried=found.tried.tolist(),
    )


def _ranks(values: np.ndarray) -> np.ndarray:
    """Along the last axis, centred and doubled, with ties sharing their mean rank."""
    a, b = values[..., :, None], values[..., None, :]
    ranks: np.ndarray = np.sign(a - b).sum(-1)
    return ranks


def spearman(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Zero where either is constant."""
    x, y = _ranks(x), _ranks(y)
    spread = np.sqrt((x * x).sum(-1) * (y * y).sum(-1))
    correlation: np.ndarray = (x * y).sum(-1) / np.where(spread, spread, 1)
    return correlation


def success_rises_with_representation(lab: Lab) -> Outcome:
    found = swaps(lab)
    if len(found.right) < MIN_GROUPS:
        raise NotTested(f"the baseline is right for only {len(found.right)} groups")
    rows = _diagnose(lab, found)
    x, y = (np.array([row[key] for row in rows]) for key in ("representation", "rate"))
    resampled = np.random.default_rng(SEED).integers(len(rows), size=(RESAMPLES, len(rows)))
    low, high = _interval([spearman(x[chosen], y[chosen]) for chosen in resampled])
    proxy = experiment(lab).study.representation
    return Outcome(
        low > 0,
        f"the 95% interval of the rank correlation between {proxy} and success as a target is above zero",
        low,
        f"correlation {spearman(x, y):.2f} ({low:.2f} to {high:.2f}), over the {len(rows)} groups whose baseline is right",
        untested=tuple(found.wrong),
    ).showing(proxy=proxy, targets=rows)


def _diagnose(lab: Lab, found: Swaps) -> list[dict[str, Any]]:
    """For each target: how often it is reached, and what tells the explanations of a failure apart."""
    study, names = experiment(lab).study, [found.groups[i] for i in found.right]
    sources = {}
    for target in names:
        others = [m for name in names if name != target for m in study.groups[name].members]
        sources[target] = random.Random(f"{SEED}:{target}").sample(others, min(PROBES, len(others)))

    def patches(_: "FastEngine") -> list[Request]:
        """A share of the whole difference between the donor's MLP outputs and the member's."""
        method, requests = experiment(lab), []
        for target, members in sources.items():
            for member in members:
                toward, away = (study.prompt(method.donor(target)),), (study.prompt(member),)
                for share in SHARES:
                    edits = tuple(
                        Steer(layer=layer, scale=share, toward=toward, away=away)
                        for layer in lab.subject.layers
                    )
                    requests.append(method.request(member, label("patch", target, str(share)), edits, target))
        return requests

    def dictionary() -> dict[str, list[float | None]]:
        """For each group, its reconstruction error and its share of the training corpus."""
        from circuit_claims.models.dictionary import Transcoders

        engine = lab.fast_engine()
        errors = engine.reconstruction_errors(study.prompts, lab.subject.layers)
        by_member = dict(zip(study.members, errors, strict=True))
        shares = (
            engine.dictionary.files.config.corpus_share if isinstance(engine.dictionary, Transcoders) else {}
        )
        return {
            n: [round(fmean(by_member[m] for m in g.members), 4), shares.get(n)]
            for n, g in study.groups.items()
        }

    batch, fit, rows = lab.generated("patches", patches), lab.derive("dictionary", dictionary), []
    for index, name in zip(found.right, names, strict=True):
        group, rate = study.groups[name], found.into(index)
        reached = (
            fmean(batch[m, label("patch", name, str(s))].predicts(group.answer).holds for m in sources[name])
            for s in SHARES
        )
        needed = next((share for share, often in zip(SHARES, reached, strict=True) if often >= 0.5), None)
        error, corpus_share = fit[name]
        fires = any(trial(lab, member).strength(name) for member in group.members)
        explanation = "no such features" if not fires else "spread out" if needed else "beyond these MLPs"
        rows.append(
            {
                "group": name,
                "rate": round(rate, 4),
                "representation": group.representation,
                "features": len(lab.supernode(name)),
                "mlp_share_needed": needed,
                "reconstruction_error": error,
                "corpus_share": corpus_share,
                "explanation": None if rate >= 0.5 else explanation,
            }
        )
    return sorted(rows, key=lambda row: -row["rate"])
