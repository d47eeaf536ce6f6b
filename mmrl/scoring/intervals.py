"""Computes 95% confidence intervals, treating the evaluated rows as a random sample."""

import math
from collections.abc import Callable, Mapping, Sequence
from random import Random
from statistics import fmean, pvariance, stdev
from typing import TypeVar

from scipy.special import stdtrit

Interval = tuple[float, float]
_Row = TypeVar("_Row")
_Z = 1.959964  # the normal distribution's 97.5% quantile
_JACKKNIFE_FOLDS = 20


def mean_interval(values: Sequence[float], is_share: bool = True) -> Interval:
    """Returns the interval of the values' mean: Wilson's if all are 0 or 1, and otherwise Student's.

    `is_share` says that the mean cannot be above 1. It is ignored if a value lies outside 0 to 1.
    """
    mean = fmean(values)
    count = len(values)
    is_share = is_share and 0 <= min(values) <= max(values) <= 1
    if is_share and (count == 1 or set(values) <= {0, 1}):
        return _wilson_interval(mean, count)

    margin = math.inf
    if count > 1:
        margin = _student_quantile(count) * stdev(float(value) for value in values) / math.sqrt(count)
    floor = 0.0 if min(values) >= 0 else -math.inf
    ceiling = 1.0 if is_share else math.inf
    return max(mean - margin, floor), min(mean + margin, ceiling)


def jackknife_intervals(
    rows: Sequence[_Row], measure: Callable[[list[_Row]], Mapping[str, float]], values: Mapping[str, float]
) -> dict[str, Interval]:
    """Returns intervals for metrics that are not means, such as AP. `values` are those metrics on all rows.

    It calls `measure` once for each fold that it leaves out. A bootstrap would need hundreds of calls.
    """
    shuffled = Random(0).sample(list(rows), len(rows))
    folds = min(_JACKKNIFE_FOLDS, len(rows))
    fold_results = []
    for fold in range(folds):
        kept = [row for index, row in enumerate(shuffled) if index % folds != fold]
        if kept:
            fold_results.append(measure(kept))

    intervals = {}
    for name, value in values.items():
        estimates = [float(result[name]) for result in fold_results if name in result]
        count = len(estimates)
        margin = math.inf
        if count > 1 and all(math.isfinite(estimate) for estimate in estimates):
            margin = _student_quantile(count) * math.sqrt((count - 1) * pvariance(estimates))
        floor = 0.0 if min([value, *estimates]) >= 0 else -math.inf
        intervals[name] = (max(value - margin, floor), value + margin)
    return intervals


def _wilson_interval(mean: float, count: int) -> Interval:
    """Returns Wilson's score interval, which keeps a width even when every value is 0 or every value is 1."""
    denominator = 1 + _Z**2 / count
    centre = (mean + _Z**2 / (2 * count)) / denominator
    margin = _Z * math.sqrt(mean * (1 - mean) / count + _Z**2 / (4 * count**2)) / denominator
    # Rounding must not put the mean outside its own interval.
    low = min(mean, centre - margin)
    high = max(mean, centre + margin)
    return max(0.0, low), min(1.0, high)


def _student_quantile(count: int) -> float:
    """Returns the 97.5% quantile of Student's t distribution for a sample of this size."""
    return float(stdtrit(count - 1, 0.975))
