"""When a figure on new sentences counts as the paper's. These rules were fixed before any of them was run.

A mean must lie within a quarter of the published one, and a share within ten points. It holds if its whole 95% interval
does, is refuted if none of it does, and is otherwise inconclusive.
"""

from typing import NamedTuple

import numpy as np

from circuit_claims import Outcome, matches_printed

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
    return _replicates(ours, published, MEANS_WITHIN * published)


def share_replicates(ours, published):
    return _replicates(ours, f"{published:.1%}", SHARES_WITHIN)


def _replicates(ours, printed, within):
    return matches_printed(ours.value, printed, "the paper", within=within, interval=(ours.low, ours.high))


def is_positive(gap, rule, observed):
    """For a claim that one thing exceeds another. `gap` is the first less the second."""
    observed = f"{observed}; gap {gap.written('.2f')}"
    outcome = Outcome(gap.low > 0, f"{rule}, over the whole 95% interval", round(gap.low, 6), observed)
    return outcome.inconclusive("the gap's interval includes zero") if gap.low <= 0 < gap.high else outcome
