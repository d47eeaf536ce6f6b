"""How much better than expected each completion did."""

import math
from collections.abc import Callable, Sequence
from statistics import fmean, stdev, variance

from mmrl.config.algorithm import AlgorithmConfig
from mmrl.core.group import Group

Rewards = Sequence[Sequence[float]]  # one list for each of the step's groups
TEMPORAL_BONUS = "temporal_bonus"  # the name of a completion's part
_EPSILON = 1e-6


def assign_advantages(groups: Sequence[Group], settings: AlgorithmConfig) -> None:
    found = advantages([group.rewards for group in groups], settings.baseline, settings.scale)
    for group, values in zip(groups, found, strict=True):
        # Added after scaling, which would cancel a bonus that goes to every right answer.
        bonuses = _centred(
            [each.parts.get(TEMPORAL_BONUS, 0.0) * bool(settings.temporal) for each in group.completions]
        )
        weight = math.exp(1 - mean_accuracy(group)) if settings.difficulty_weights else 1.0
        for completion, value, bonus in zip(group.completions, values, bonuses, strict=True):
            completion.advantage = weight * (value + bonus)


def advantages(rewards: Rewards, baseline: str = "group", scale: str = "group") -> list[list[float]]:
    if not rewards:
        return []
    scaled = zip(_BASELINES[baseline](rewards), _SCALES[scale](rewards), strict=True)
    return [[each / divisor for each in group] for group, divisor in scaled]


def is_flat(rewards: Sequence[float]) -> bool:
    return min(rewards) == max(rewards)


def mean_accuracy(group: Group) -> float:
    """Of the model's own completions."""
    return fmean(each.accuracy for each in group.completions if not each.given)


def _centred(rewards: Sequence[float]) -> list[float]:
    """Exactly 0 if they are all equal, where rounding would leave a little that scaling then blows up."""
    mean = rewards[0] if is_flat(rewards) else fmean(rewards)
    return [reward - mean for reward in rewards]


def _leave_one_out(rewards: Rewards) -> list[list[float]]:
    return [[each * len(group) / (len(group) - 1) for each in _centred(group)] for group in rewards]


def _against_the_batch(rewards: Rewards) -> list[list[float]]:
    centred = iter(_centred(_joined(rewards)))
    return [[next(centred) for _ in group] for group in rewards]


def _beta_densities(rewards: Rewards) -> list[float]:
    """BNPO: each group's mean under a Beta distribution that is fitted to all the means."""
    from scipy.stats import beta

    low, high = min(0.0, *_joined(rewards)), max(1.0, *_joined(rewards))  # shaping can leave 0 to 1
    means = [(fmean(group) - low) / (high - low) for group in rewards]
    mean = fmean(means)
    concentration = 0.0 if max(means) - min(means) < _EPSILON else max(0.0, mean * (1 - mean) / variance(means) - 1)
    densities = beta.pdf(means, 1 + concentration * mean / 3, 1 + concentration * (1 - mean) / 3)
    return [max(float(each), _EPSILON) * (high - low) for each in densities]


def _joined(rewards: Rewards) -> list[float]:
    return [reward for group in rewards for reward in group]


_BASELINES: dict[str, Callable[[Rewards], list[list[float]]]] = {
    "group": lambda rewards: list(map(_centred, rewards)),
    "leave_one_out": _leave_one_out,
    "batch": _against_the_batch,
}
_SCALES: dict[str, Callable[[Rewards], list[float]]] = {
    "group": lambda rewards: [stdev(group) + _EPSILON for group in rewards],
    "batch": lambda rewards: [stdev(_joined(rewards)) + _EPSILON] * len(rewards),
    "mean": lambda rewards: [fmean(group) - min(group) + _EPSILON for group in rewards],
    "beta": _beta_densities,
    "none": lambda rewards: [1.0] * len(rewards),
}
