"""Means, shares and ratios, with 95% intervals that err on the wide side. All are seeded, so a replay agrees."""

from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
import scipy  # which loads its slow parts only when they are used
from numpy.typing import NDArray

from circuit_claims.errors import ClaimsError, NotTested
from circuit_claims.spec.estimate import Estimate
from circuit_claims.spec.options import SEED
from circuit_claims.spec.stored import plain

Numbers = NDArray[np.float64]
Labels = Iterable[Hashable]
_TAIL = 0.025
_RESAMPLES = 4000
_MOST_CLUSTERS = 500
"""More are dealt at random into this many, which bounds the cost and widens the interval by under 1%."""
_SKEW_ALLOWANCE = 0.5
_LEAST_ERROR = 0.1
"""A resample's standard error counts as at least this share of the sample's. One of equal values is left out."""


def mean(values: Iterable[float], by: Labels | None = None) -> Estimate:
    """`by` has a label for each value. Values of one label, such as a template, are a cluster, resampled whole.

    To compare two conditions on the same items, take `mean(after - before)`. On each side, the interval is the wider
    of Student's and a studentized bootstrap's, widened further where the sample is small or skewed. Differences of
    flags, and values that are all equal, are treated as a share by clusters is. With no items, or with differing
    values in a single cluster, the case is not tested.
    """
    numbers = _numbers("mean", values := _listed(values))
    if all(isinstance(each, bool) for each in values):
        return share(numbers, by)
    # Differences of flags have too many ties for a studentized bootstrap, and are uncertain even if all agree.
    if np.isin(numbers / (step := float(np.abs(numbers).max()) or 1.0), (-1, 0, 1)).all():
        clusters = _clusters("mean", range(len(numbers)) if by is None else by, len(numbers))
        low, high = (step * (2 * end - 1) for end in _clustered_bounds((numbers / step + 1) / 2, [clusters]))
        value = float(np.clip(numbers.mean(), low, high))  # which rounding may put just outside
        return Estimate(value, low, high, len(numbers), _bounded([clusters]), float(numbers.std()))
    return _ratio_of_sums("mean", numbers, np.ones_like(numbers), by)


def ratio(numerators: Iterable[float], denominators: Iterable[float], by: Labels | None = None) -> Estimate:
    """The mean of `numerators` over that of `denominators`, which are paired item by item.

    The interval is made as a mean's is. If the denominator may be zero, the case is not tested.
    """
    above, below = _numbers("ratio", numerators), _numbers("ratio", denominators)
    if len(above) != len(below):
        raise ClaimsError(
            f"ratio: give a denominator for each of {len(above):,} numerators, not {len(below):,}"
        )
    return _ratio_of_sums("ratio", above, below, by)


def share(flags: Iterable[object], by: Labels | None = None, and_by: Labels | None = None) -> Estimate:
    """Of `flags`, those that are true. `and_by` labels a second set of clusters, which cuts across the first.

    The interval is Clopper-Pearson's. With clusters it is a Bayesian bootstrap of them, beside one more that is as
    bad as can be. So twelve clusters that all succeed still allow a share of 74%.
    """
    numbers = _numbers("share", flags)
    if not np.isin(numbers, (0, 1)).all():
        raise ClaimsError("share: give True or False for each item: for other numbers, use mean()")
    size, hits = len(numbers), int(numbers.sum())
    if factors := [_clusters("share", labels, size) for labels in (by, and_by) if labels is not None]:
        low, high = _clustered_bounds(numbers, factors)
        method = _bounded(factors)
    else:
        low = scipy.special.betaincinv(hits, size - hits + 1, _TAIL) if hits else 0
        high = scipy.special.betaincinv(hits + 1, size - hits, 1 - _TAIL) if hits < size else 1
        method = "Clopper-Pearson"
    return Estimate(hits / size, float(low), float(high), size, method, float(numbers.std()), is_share=True)


def rank_correlation(first: Iterable[float], second: Iterable[float]) -> Estimate:
    """Spearman's, with the interval of Bonett and Wright (2000). It is zero where either is constant."""
    x, y = _numbers("correlation", first), _numbers("correlation", second)
    if (size := len(x)) < 4:
        raise NotTested(f"a correlation of {size} items has no interval")
    value = float(scipy.stats.spearmanr(x, y).statistic) if np.ptp(x) and np.ptp(y) else 0.0
    # Shrunk a little, since a few items may fall in perfect order by chance.
    centre, reach = (
        np.arctanh(value * (1 - 1 / size)),
        scipy.special.ndtri(1 - _TAIL) * np.sqrt((1 + value**2 / 2) / (size - 3)),
    )
    low, high = np.tanh([centre - reach, centre + reach]).tolist()
    return Estimate(value, min(low, value), max(high, value), size, "Fisher's transformation")


def _bounded(factors: list[NDArray[np.intp]]) -> str:
    return f"Bayesian bootstrap of {' x '.join(str(each.max() + 1) for each in factors)} clusters and a worst case"


def _clustered_bounds(flags: Numbers, factors: list[NDArray[np.intp]]) -> tuple[float, float]:
    """Clusters get random weights, beside one more that is all false for the low end, and all true for the high.

    Items lie between 0 and 1. Where each cluster is a single flag, this is the Clopper-Pearson interval.
    """
    rows, columns = factors if len(factors) == 2 else (factors[0], np.zeros_like(factors[0]))
    tables = np.zeros((2, rows.max() + 1, columns.max() + 1))
    np.add.at(tables[0], (rows, columns), flags)
    np.add.at(tables[1], (rows, columns), 1)
    rng = np.random.default_rng(SEED)
    row_weights, column_weights = (
        rng.exponential(size=(_RESAMPLES, count)) if count > 1 else np.ones((_RESAMPLES, 1))
        for count in tables.shape[1:]
    )
    hits, sizes = (row_weights @ tables * column_weights).sum(-1)
    unseen = rng.exponential(size=_RESAMPLES) * len(flags) / min(each.max() + 1 for each in factors)
    low, high = (
        np.quantile(hits / (sizes + unseen), _TAIL),
        np.quantile((hits + unseen) / (sizes + unseen), 1 - _TAIL),
    )
    return float(min(low, flags.mean())), float(max(high, flags.mean()))


def _ratio_of_sums(name: str, above: Numbers, below: Numbers, by: Labels | None) -> Estimate:
    """The wider, on each side, of Student's interval and the studentized bootstrap's, which follows skew."""
    clusters = _clusters(name, range(len(above)) if by is None else by, len(above))
    sums, count = np.array([np.bincount(clusters, each) for each in (above, below)]), int(clusters.max() + 1)
    if count < 2:
        raise NotTested(f"a {name} of one {'item' if by is None else 'cluster'} has no interval")
    student = float(scipy.special.stdtrit(count - 1, 1 - _TAIL))
    if (below <= 0).any() and abs(sums[1].mean()) <= student * sums[1].std(ddof=1) / np.sqrt(count):
        raise NotTested(
            f"the ratio has no bounds, since its denominator, about {below.mean():.3g}, may be zero"
        )
    value, error = (float(each) for each in _with_error(*sums))
    reach = [student, student]
    if error:
        drawn = np.random.default_rng(SEED).integers(count, size=(_RESAMPLES, count))
        with np.errstate(divide="ignore", invalid="ignore"):  # a resample's denominators may all be zero
            values, errors = _with_error(*sums[:, drawn])
            pivots = ((values - value) / np.maximum(errors, _LEAST_ERROR * error))[errors > 1e-9 * error]
        # A small sample understates its own skew, so the tails are read further out.
        tail = scipy.special.ndtr(-student * np.sqrt(count / (count - 1)))
        lowest, highest = np.nanquantile(pivots, [tail, 1 - tail])
        reach = [max(student, float(highest)), max(student, float(-lowest))]
        # So is the long side: a sample that shows some skew has most often missed more.
        reach = [side * (side / min(reach)) ** _SKEW_ALLOWANCE for side in reach]
    method = "studentized bootstrap" + f" of {count} clusters" * (by is not None)
    spread = float((above - value * below).std(ddof=1) / abs(below.mean()))
    return Estimate(value, value - reach[0] * error, value + reach[1] * error, len(above), method, spread)


def _with_error(above: Numbers, below: Numbers) -> tuple[Numbers, Numbers]:
    """Along the last axis: the ratio of the sums, and its standard error."""
    value = above.sum(-1) / below.sum(-1)
    residuals = above - np.asarray(value)[..., None] * below
    return value, residuals.std(-1, ddof=1) * np.sqrt(above.shape[-1]) / np.abs(below.sum(-1))


def _listed(items: Any) -> Any:
    """From an array, a tensor or a generator too."""
    is_lazy = isinstance(items, Iterable) and not isinstance(items, str) and not hasattr(items, "tolist")
    return plain(list(items) if is_lazy else items)


def _numbers(name: str, values: Iterable[object]) -> Numbers:
    try:
        numbers = np.array(_listed(values), float)
    except TypeError, ValueError:
        raise ClaimsError(
            f"{name}: give a list of numbers, or of True and False, not {values!r:.60}"
        ) from None
    if numbers.ndim != 1:
        raise ClaimsError(f"{name}: give one number for each item, in a flat list, not shape {numbers.shape}")
    if not np.isfinite(numbers).all():
        raise ClaimsError(f"{name}: item {np.isfinite(numbers).argmin()} is not a finite number")
    if not len(numbers):
        raise NotTested(f"there is nothing to take a {name} of")
    return numbers


def _clusters(name: str, labels: Labels, size: int) -> NDArray[np.intp]:
    """Each item's, numbered from 0."""
    numbered: dict[Hashable, int] = {}
    try:
        clusters = np.array([numbered.setdefault(label, len(numbered)) for label in _listed(labels)], np.intp)
    except TypeError:
        clusters = np.array([], np.intp)
    if isinstance(labels, str) or len(clusters) != size:
        raise ClaimsError(
            f"{name}: by: give a list with a label, such as its template, for each of {size:,} items"
        )
    if len(numbered) > _MOST_CLUSTERS:
        return (np.random.default_rng(SEED).permutation(len(numbered)) % _MOST_CLUSTERS)[clusters]
    return clusters
