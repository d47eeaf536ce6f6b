"""Rewards that depend on a completion's length. Each is added to the reward, and logged as a part."""

import math
from collections.abc import Iterator, Sequence
from statistics import fmean, pstdev

from mmrl.algorithms.advantages import mean_accuracy
from mmrl.config.algorithm import AlgorithmConfig, LengthBonusConfig, LengthPenaltyConfig, OverlongConfig
from mmrl.core.group import Completion, Group, is_right

_Changes = Iterator[tuple[Completion, float]]


def shape_lengths(groups: Sequence[Group], settings: AlgorithmConfig, max_new_tokens: int) -> None:
    if settings.overlong:
        _add("overlong", groups, _overlong(groups, settings.overlong, max_new_tokens))
    if settings.length_bonus:
        _add("length_bonus", groups, _bonus(groups, settings.length_bonus))
    if settings.length_penalty:
        _add("length_penalty", groups, _penalty(groups, settings.length_penalty))


def _overlong(groups: Sequence[Group], settings: OverlongConfig, max_new_tokens: int) -> _Changes:
    """DAPO's soft penalty, from nothing to all of it over the last tokens that are allowed."""
    ramp = settings.share * max_new_tokens
    for completion in (each for group in groups for each in group.completions if not each.given):
        yield completion, -settings.penalty * max(0.0, completion.length - max_new_tokens + ramp) / ramp


def _bonus(groups: Sequence[Group], settings: LengthBonusConfig) -> _Changes:
    """Video-R1's, for right answers of the wanted length in a group that has at least two."""
    for right in map(_right, groups):
        for completion in right:
            yield (
                completion,
                settings.bonus * (len(right) > 1 and settings.min_tokens <= completion.length <= settings.max_tokens),
            )


def _penalty(groups: Sequence[Group], settings: LengthPenaltyConfig) -> _Changes:
    """After GRPO-lambda: only the most accurate groups are pressed to be brief, and only their right answers."""
    best = sorted(groups, key=mean_accuracy, reverse=True)[: math.ceil(settings.share * len(groups) - 1e-9)]
    for right in filter(None, map(_right, best)):
        lengths = [completion.length for completion in right]
        mean, spread = fmean(lengths), pstdev(lengths) or 1.0
        for completion in right:
            yield completion, -settings.penalty / (1 + math.exp((mean - completion.length) / spread))


def _right(group: Group) -> list[Completion]:
    return [each for each in group.completions if is_right(each, group) and not each.given]


def _add(part: str, groups: Sequence[Group], changes: _Changes) -> None:
    for completion in (each for group in groups for each in group.completions):
        completion.parts[part] = 0.0
    for completion, change in changes:
        completion.reward += change
        completion.parts[part] += change
