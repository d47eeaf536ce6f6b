"""The base class for code that watches a run."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from mmrl.core.group import Group


class Callback:
    """Override what you need. With several processes, only the leading one makes these calls."""

    def on_step(self, step: int, metrics: Mapping[str, float], groups: Sequence[Group]) -> None:
        """After the step's update, and before any evaluation or checkpoint that is due."""

    def on_evaluation(self, step: int, metrics: Mapping[str, float], groups: Sequence[Group]) -> None:
        """After each of the run's own evaluations, which has one greedy completion for each row."""

    def on_save(self, step: int, folder: Path) -> None:
        """Once the checkpoint is whole on the disk."""
