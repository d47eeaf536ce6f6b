"""GRPO-CARE (`algorithm.care`) pays good answers that follow from their reasoning.

A moving average of the policy says how likely each answer is, given the reasoning before it.
"""

import math
from collections.abc import Sequence
from statistics import fmean

from mmrl.algorithms.method import Method, RolloutBatch, Services
from mmrl.algorithms.reward_parts import set_part
from mmrl.algorithms.second_view import rescored
from mmrl.config.methods import CareConfig
from mmrl.core.trajectory import RolloutGroup

_LEAST_ACCURACY = 0.1


class Care(Method):
    single_turn_key = "care"

    def is_on(self) -> bool:
        return self.config.algorithm.care is not None

    def after_scoring(self, groups: Sequence[RolloutGroup], batch: RolloutBatch, services: Services) -> None:
        settings = self.config.algorithm.care
        assert settings
        with batch.clock("reward"):
            results = rescored([(group, group.prompt) for group in groups], "ema", services)
        for group, views in zip(groups, results, strict=True):
            pairs = zip(group.view().completions, views, strict=True)
            scored = [(completion, view) for completion, view in pairs if not completion.unscored]
            accuracies = [completion.accuracy for completion, _ in scored]
            likelihoods = [math.exp(fmean(view.logprobs[view.answer_start : view.answer_end])) for _, view in scored]
            for (completion, _), bonus in zip(scored, bonuses(accuracies, likelihoods, settings), strict=True):
                set_part(completion, "care_bonus", bonus)


def bonuses(accuracies: Sequence[float], likelihoods: Sequence[float], settings: CareConfig) -> list[float]:
    """Among a group's better answers, pays those that are about as likely as the mean of them, or more."""
    capped = [min(likelihood, settings.most_likelihood) for likelihood in likelihoods]
    are_good = [accuracy > _LEAST_ACCURACY and accuracy >= fmean(accuracies) - 1e-9 for accuracy in accuracies]
    good = [likelihood for likelihood, is_good in zip(capped, are_good, strict=True) if is_good]
    least = fmean(good) - settings.margin if good else math.inf
    return [
        settings.bonus * accuracy if is_good and likelihood >= least else 0.0
        for accuracy, likelihood, is_good in zip(accuracies, capped, are_good, strict=True)
    ]
