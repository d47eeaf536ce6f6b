"""95% confidence intervals, which treat the rows as a random sample."""

import math
from collections.abc import Callable, Mapping, Sequence
from random import Random
from statistics import fmean, pvariance, stdev
from typing import TypeVar

from scipy.special import stdtrit

Interval = tuple[float, float]
_Row = TypeVar("_Row")
_Z = 1.959964
_JACKKNIFE_FOLDS = 20


def mean_interval(values: Sequence[float], is_share: bool = True) -> Interval:
    """Wilson's interval for values of 0 and 1, which stays honest when all are alike. Otherwise Student's."""
    mean, count = fmean(values), len(values)
    is_share = is_share and 0 <= min(values) <= max(values) <= 1
    if is_share and (count == 1 or set(values) <= {0, 1}):
        centre = (mean + _Z**2 / (2 * count)) / (1 + _Z**2 / count)
        reach = _Z * math.sqrt(mean * (1 - mean) / count + _Z**2 / (4 * count**2)) / (1 + _Z**2 / count)
        return max(0.0, min(mean, centre - reach)), min(1.0, max(mean, centre + reach))
    reach = _student(count) * stdev(map(float, values)) / math.sqrt(count) if count > 1 else math.inf
    return max(mean - reach, 0.0 if min(values) >= 0 else -math.inf), min(mean + reach, 1.0 if is_share else math.inf)


def jackknife_intervals(
    rows: Sequence[_Row], measure: Callable[[list[_Row]], Mapping[str, float]], values: Mapping[str, float]
) -> dict[str, Interval]:
    """For figures that are not means, such as AP. It measures 20 times, where a bootstrap would need hundreds."""
    shuffled, folds = Random(0).sample(list(rows), len(rows)), min(_JACKKNIFE_FOLDS, len(rows))
    kept = [[row for number, row in enumerate(shuffled) if number % folds != fold] for fold in range(folds)]
    repeats = [measure(each) for each in kept if each]
    intervals = {}
    for name, value in values.items():
        seen = [float(repeat[name]) for repeat in repeats if name in repeat]
        known = len(seen) > 1 and all(map(math.isfinite, seen))
        reach = _student(len(seen)) * math.sqrt((len(seen) - 1) * pvariance(seen)) if known else math.inf
        intervals[name] = max(value - reach, 0.0 if min([value, *seen]) >= 0 else -math.inf), value + reach
    return intervals


def _student(count: int) -> float:
    return float(stdtrit(count - 1, 0.975))
