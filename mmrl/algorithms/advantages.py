"""How much better than its group each completion did."""

from collections.abc import Sequence
from statistics import fmean, stdev


def is_flat(rewards: Sequence[float]) -> bool:
    return min(rewards) == max(rewards)


def group_advantages(rewards: Sequence[float]) -> list[float]:
    """(reward - mean) / (sample standard deviation + 1e-6), and exactly 0 in a flat group."""
    if is_flat(rewards):
        return [0.0] * len(rewards)
    mean, spread = fmean(rewards), stdev(rewards) + 1e-6
    return [(reward - mean) / spread for reward in rewards]
