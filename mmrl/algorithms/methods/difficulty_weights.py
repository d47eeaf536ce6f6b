"""Difficulty weights (`algorithm.difficulty_weights`) scale a group's advantages by up to e where it is hard."""

import math

from mmrl.algorithms.method import Method, RolloutBatch, Services
from mmrl.core.group import mean_accuracy


class DifficultyWeights(Method):
    def is_on(self) -> bool:
        return self.config.algorithm.difficulty_weights

    def after_advantages(self, batch: RolloutBatch, services: Services) -> None:
        for group in batch.kept_groups:
            weight = math.exp(1 - mean_accuracy(group))
            for completion in group.completions:
                completion.advantage *= weight
