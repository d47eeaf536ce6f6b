"""The base class for code that watches a run."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from mmrl.core.group import Group


class Callback:
    """Watches a run. Override the methods that you need. With several processes, only the main rank calls them."""

    def on_step(self, step: int, metrics: Mapping[str, float], groups: Sequence[Group]) -> None:
        """Runs after the step's update, and before any evaluation or checkpoint that is due."""

    def on_evaluation(self, step: int, metrics: Mapping[str, float], groups: Sequence[Group]) -> None:
        """Runs after each evaluation during training. Each group is one row with one greedy completion."""

    def on_save(self, step: int, folder: Path) -> None:
        """Runs once the whole checkpoint is on the disk, in `folder`."""
