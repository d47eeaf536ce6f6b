"""From the training data to one step's scored groups."""

from collections.abc import Callable
from dataclasses import dataclass

from mmrl.algorithms.advantages import group_advantages
from mmrl.group import Group
from mmrl.reporting.metrics import Stopwatch
from mmrl.rollout.sampling import Groups
from mmrl.task import Task
from mmrl.training.actor import Actor
from mmrl.training.feed import TrainingFeed
from mmrl.training.packing import Rollout
from mmrl.training.posing import Posed


@dataclass(frozen=True)
class Experience:
    groups: list[Group]  # of all ranks
    rollouts: list[Rollout]  # of this rank
    drawn: list[int]  # the place in the data after this step
    metrics: dict[str, float]


@dataclass(frozen=True)
class _Started:
    posed: dict[int, Posed]
    wait: Callable[[], Groups]
    drawn: list[int]
    metrics: dict[str, float]
    version: int  # of the weights that it samples from


class Collector:
    def __init__(self, actor: Actor, feed: TrainingFeed) -> None:
        self._actor, self._feed, self._config = actor, feed, actor.config
        self._ahead: _Started | None = None

    def collect(self, step: int, clock: Stopwatch) -> Experience:
        """With overlap, the next step's rollout starts before this one's update, and so is one update old at most."""
        started, self._ahead = self._ahead or self._start(step, clock), None
        with clock("rollout"):
            sampled = started.wait()
            self._actor.sampler.rest()
        metrics = started.metrics
        if self._config.rollout.server.overlap:
            metrics = metrics | {"staleness": self._actor.policy.version - started.version}
            self._ahead = self._start(step + 1, clock) if step < self._config.train.steps else None
        with clock("reward"):
            groups = self._compared(self._actor.score(started.posed, sampled))
            advantages = {key: _assign_advantages(group) for key, group in groups.items()}
        own = zip(started.posed.items(), sampled, strict=True)
        rollouts = [Rollout(posed.prompt, completions, advantages[key]) for (key, posed), completions in own]
        return Experience(list(groups.values()), rollouts, started.drawn, metrics)

    def rewind(self, drawn: list[int]) -> None:
        self._feed.mixture.drawn, self._ahead = list(drawn), None

    def _start(self, step: int, clock: Stopwatch) -> _Started:
        settings = self._config.rollout
        with clock("data"):
            posed = self._feed.take(progress=min(1.0, (step - 1) / self._config.train.steps))
        with clock("rollout"):
            wait = self._actor.start(posed, settings.group_size, settings.temperature, "train")
        return _Started(posed, wait, list(self._feed.mixture.drawn), self._feed.metrics(), self._actor.policy.version)

    def _compared(self, own: dict[int, Group]) -> dict[int, Group]:
        """Every rank runs `score_batch`, so that a task's state stays the same on all. The leader's rewards count."""
        actor = self._actor
        pooled = actor.pooled(
            own, lambda group: type(actor.tasks[group.sample.task]).score_batch is not Task.score_batch
        )
        with actor.cluster.agreeing():
            groups = actor.scorer.compare(list(pooled.values()))
        for group, completions in zip(groups, actor.cluster.share([each.completions for each in groups]), strict=True):
            group.completions = completions
        return dict(zip(pooled, groups, strict=True))


def _assign_advantages(group: Group) -> list[float]:
    advantages = group_advantages(group.rewards)
    for completion, advantage in zip(group.completions, advantages, strict=True):
        completion.advantage = advantage
    return advantages
