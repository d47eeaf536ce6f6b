"""Samples the next step on a server while this step trains (`rollout.server.overlap`)."""

from collections.abc import Callable
from dataclasses import dataclass

from mmrl.algorithms.method import RolloutBatch
from mmrl.core.trajectory import RolloutGroup
from mmrl.rollout.collector import Collector, CollectorState
from mmrl.rollout.loader import PromptBatch


@dataclass(frozen=True)
class _RunningRollout:
    prompt_batch: PromptBatch
    wait: Callable[[], list[RolloutGroup]]
    policy_version: int  # of the weights that it samples from


class OverlappingCollector(Collector):
    """Starts the next step's rollout before this step's update, so a rollout is at most one update old."""

    _running: _RunningRollout | None = None

    def generate(self, prompt_batch: PromptBatch, batch: RolloutBatch) -> list[RolloutGroup]:
        running = self._running or self._start(prompt_batch, batch)
        self._running = None
        with batch.clock("rollout"):
            groups = running.wait()
        batch.metrics["staleness"] = self._actor.policy.version - running.policy_version
        if batch.step < self._config.train.steps:
            self._running = self._start(self._load(batch.step + 1, batch), batch)
        return groups

    def restore(self, state: CollectorState) -> None:
        super().restore(state)
        self._running = None

    def _load(self, step: int, batch: RolloutBatch) -> PromptBatch:
        if self._running:
            return self._running.prompt_batch
        return super()._load(step, batch)

    def _start(self, prompt_batch: PromptBatch, batch: RolloutBatch) -> _RunningRollout:
        settings = self._config.rollout
        with batch.clock("rollout"):
            wait = self._actor.start_generating(
                prompt_batch.prompts, settings.group_size, settings.temperature, "train"
            )
        return _RunningRollout(prompt_batch, wait, self._actor.policy.version)
