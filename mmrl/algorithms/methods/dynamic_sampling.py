"""Drops the groups that teach nothing, and says how many prompts to draw in their place."""

import math
from collections.abc import Mapping

from mmrl.algorithms.advantages import is_flat, mean_accuracy
from mmrl.config.algorithm import RefillConfig
from mmrl.core.group import Group


class Refill:
    """For one step. Without settings it keeps the first round whole."""

    def __init__(self, settings: RefillConfig | None, wanted: int) -> None:
        self._settings, self._wanted, self._rounds = settings, wanted, 0
        self.kept: dict[int, Group] = {}
        self.dropped: dict[int, Group] = {}

    def add(self, groups: Mapping[int, Group]) -> int:
        """Takes a round's groups, and gives the size of the next round, or 0."""
        self._rounds += 1
        for key, group in groups.items():
            (self.kept if len(self.kept) < self._wanted and self._teaches(group) else self.dropped)[key] = group
        if not self._settings or self._rounds > self._settings.rounds:
            return 0
        missing, drawn = self._wanted - len(self.kept), len(self.kept) + len(self.dropped)
        return min(self._wanted, math.ceil(missing * drawn / max(1, len(self.kept))))

    def metrics(self) -> dict[str, float]:
        counts = {"refill/rounds": self._rounds - 1, "refill/dropped": len(self.dropped)}
        return {**counts, "refill/missing": self._wanted - len(self.kept)} if self._settings else {}

    def _teaches(self, group: Group) -> bool:
        if (band := self._settings) is None:
            return True
        has_target = any(each.given for each in group.completions)
        return not is_flat(group.rewards) and (
            has_target or band.min_accuracy <= mean_accuracy(group) <= band.max_accuracy
        )
