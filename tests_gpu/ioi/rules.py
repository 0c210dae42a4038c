"""When a figure on new sentences counts as the paper's. These rules were fixed before any of them was run.

A mean must lie within a quarter of the published one, and a share within ten points. It holds if its whole 95% interval
does, is refuted if none of it does, and is otherwise inconclusive.
"""

from typing import NamedTuple

import numpy as np

from circuit_claims import Outcome

RESAMPLES = 2000
MEANS_WITHIN, SHARES_WITHIN = 0.25, 0.10


class Estimate(NamedTuple):
    value: float
    low: float
    high: float

    def written(self, form):
        return f"{self.value:{form}} (95% interval {self.low:{form}} to {self.high:{form}})"


def estimate(*columns, of=lambda mean: mean):
    """`of` their means, with a bootstrap interval. Sentences are resampled, and the templates are taken as given."""
    count = len(columns[0])
    weights = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), RESAMPLES) / count
    resampled = [of(*(each @ column for column in columns)) for each in weights]
    value = of(*(np.mean(column, axis=0) for column in columns))
    return Estimate(float(value), *np.percentile(resampled, [2.5, 97.5]).tolist())


def mean_replicates(ours, published):
    return _within(ours, published, MEANS_WITHIN * published, ".2f")


def share_replicates(ours, published):
    return _within(ours, published, SHARES_WITHIN, ".1%")


def _within(ours, published, allowed, form):
    low, high = published - allowed, published + allowed
    observed = f"{ours.written(form)}; the paper has {published:{form}}"
    inside = min(ours.low - low, high - ours.high)
    rule = f"the 95% interval lies between {low:{form}} and {high:{form}}"
    outcome = Outcome(inside >= 0, rule, round(inside, 6), observed).showing(
        published=published, **ours._asdict()
    )
    if inside < 0 and ours.high >= low and ours.low <= high:
        return outcome.inconclusive(f"the interval is partly outside {low:{form}} to {high:{form}}")
    return outcome


def is_positive(gap, rule, observed):
    """For a claim that one thing exceeds another. `gap` is the first less the second."""
    observed = f"{observed}; gap {gap.written('.2f')}"
    outcome = Outcome(gap.low > 0, f"{rule}, over the whole 95% interval", round(gap.low, 6), observed)
    return outcome.inconclusive("the gap's interval includes zero") if gap.low <= 0 < gap.high else outcome
