"""Computes the 95% interval of the difference between two models that have answered the same rows."""

import math

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from mmrl.scoring.intervals import Clusters, Interval, Uncertainty, mean_interval

Scores = NDArray[np.float64]  # [seeds, rows]


def paired_interval(before: Scores, after: Scores, clusters: Clusters = None) -> Interval:
    """Returns the interval of the mean of `after` minus that of `before`.

    With one seed on each side and no clusters it is that of the paired t-test. With more, it covers the seeds' luck.
    """
    differences = after.mean(axis=0) - before.mean(axis=0)
    count = len(differences)
    mean = float(differences.mean())
    are_shares = all(scores.min() >= 0 and scores.max() <= 1 for scores in (before, after))
    limit = 1.0 if are_shares else math.inf
    of_rows = Uncertainty.of(differences, clusters)
    if math.isinf(of_rows.variance):
        return -limit, limit

    # Each is a variance of the mean difference, with its quantile.
    parts = [(of_rows.variance, of_rows.quantile)]
    for scores in (before, after):
        if len(scores) > 1:
            parts.append((_variance_from_seeds(scores), float(stdtrit(len(scores) - 1, 0.975))))
    variance = sum(part for part, _ in parts)
    if variance < 1e-24:
        if not are_shares:
            return -limit, limit
        # A width of 0 would claim certainty. Up to this share of all rows may behave unlike those that were seen.
        _, unlike = mean_interval([0.0] * count, clusters=clusters)
        return mean - unlike * (1 + mean), mean + unlike * (1 - mean)
    # This is Cochran and Cox's quantile. With two or three seeds, Welch's gives intervals that are too narrow.
    quantile = sum(part * own_quantile for part, own_quantile in parts) / variance
    margin = quantile * math.sqrt(variance)
    return max(mean - margin, -limit), min(mean + margin, limit)


def _variance_from_seeds(scores: Scores) -> float:
    """Returns the variance that the choice of seeds adds to the mean, beyond what the rows' variance already holds."""
    seeds, rows = scores.shape
    seed_means = scores.mean(axis=1)
    residuals = scores - seed_means[:, None] - scores.mean(axis=0) + scores.mean()
    noise = float((residuals**2).sum()) / ((seeds - 1) * (rows - 1))
    return float(max(0.0, seed_means.var(ddof=1) - noise / rows) / seeds)
