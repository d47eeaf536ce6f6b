"""From the training data to what one step learns from: sampled groups, or given completions."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from pydantic import BaseModel

from mmrl.algorithms.advantages import assign_advantages
from mmrl.algorithms.methods.dynamic_sampling import Refill
from mmrl.algorithms.methods.length_shaping import shape_lengths
from mmrl.algorithms.methods.replay import Replay, Stored
from mmrl.core.group import Group
from mmrl.core.task import Task
from mmrl.inference.sampling import Groups
from mmrl.learner.packing import Rollout
from mmrl.rollout.actor import Actor
from mmrl.rollout.drawn import Drawn, contrast_with_shuffled_frames, inject_targets, score_given
from mmrl.rollout.loader import Draw, FeedPlace, Taken, TrainingFeed
from mmrl.scoring.metrics import Stopwatch


class Place(BaseModel):
    """All that a collector needs to go on after a step."""

    feed: FeedPlace
    replay: list[Stored] = []


@dataclass(frozen=True)
class Experience:
    groups: list[Group]  # of all ranks
    rollouts: list[Rollout]  # of this rank
    place: Place
    metrics: dict[str, float]


@dataclass(frozen=True)
class _Started:
    taken: Taken
    wait: Callable[[], Groups]
    version: int  # of the weights that it samples from


class Collector(ABC):
    def __init__(self, actor: Actor, feed: TrainingFeed) -> None:
        self._actor, self._feed, self._config = actor, feed, actor.config

    @abstractmethod
    def collect(self, step: int, clock: Stopwatch) -> Experience:
        """`step` counts from 1 within the stage."""

    def rewind(self, place: Place) -> None:
        self._feed.rewind(place.feed)

    def _take(self, step: int, count: int, clock: Stopwatch) -> Taken:
        with clock("data"):
            return self._feed.take(count, progress=min(1.0, (step - 1) / self._config.train.steps))


class Demonstrations(Collector):
    def collect(self, step: int, clock: Stopwatch) -> Experience:
        taken = self._take(step, self._config.train.prompts_per_step, clock)
        self._actor.sampler.rest()
        with clock("reward"):
            groups = self._actor.pooled(score_given(self._actor, taken.posed), with_media=lambda _: False)
        for group in groups.values():
            group.completions[0].advantage = 1.0
        rollouts = [Rollout(each.prompt, [each.given], [1.0]) for each in taken.posed.values() if each.given]
        return Experience(list(groups.values()), rollouts, Place(feed=taken.place), taken.metrics)


class Rollouts(Collector):
    def __init__(self, actor: Actor, feed: TrainingFeed) -> None:
        super().__init__(actor, feed)
        self._settings = settings = self._config.algorithm
        self._replay = (
            Replay(settings.replay, feed, actor.cluster, self._config.train.seed) if settings.replay else None
        )
        self._buffer: list[Stored] = []
        self._ahead: _Started | None = None

    def collect(self, step: int, clock: Stopwatch) -> Experience:
        count, own, draws = self._config.train.prompts_per_step, dict[int, Drawn](), dict[int, Draw]()
        refill = Refill(self._settings.refill, count)
        while count:
            taken, drawn, metrics = self._round(step, count, clock)
            own, draws = own | drawn, draws | taken.draws
            with clock("reward"):
                count = refill.add(self._compared({key: each.group for key, each in drawn.items()}))
        with clock("rollout"):
            self._actor.sampler.rest()
        with clock("reward"):
            for part in refill.kept, refill.dropped:
                shape_lengths(list(part.values()), self._settings, self._config.rollout.max_new_tokens)
            assign_advantages(list(refill.kept.values()), self._settings)
        groups = dict(sorted((refill.kept | refill.dropped).items()))
        fresh = {key: self._rollout(own[key], group) for key, group in refill.kept.items() if key in own}
        recalled: list[Rollout] = []
        if self._replay:
            with clock("data"):
                recalled = self._replay.recall(self._buffer, step)
                self._buffer = self._replay.updated(self._buffer, step, fresh, draws)
            metrics["replayed"] = sum(self._actor.cluster.all_gather(len(recalled)))
        feed = self._feed.observe(taken.place, [(draws[key].source, group) for key, group in groups.items()])
        place = Place(feed=feed, replay=self._buffer)
        return Experience(list(groups.values()), [*fresh.values(), *recalled], place, metrics | refill.metrics())

    def rewind(self, place: Place) -> None:
        super().rewind(place)
        self._buffer, self._ahead = place.replay, None

    def _round(self, step: int, count: int, clock: Stopwatch) -> tuple[Taken, dict[int, Drawn], dict[str, float]]:
        """With overlap, the next step's rollout starts before this one's update, and so is one step old at most."""
        started, self._ahead = self._ahead or self._start(step, count, clock), None
        with clock("rollout"):
            sampled = started.wait()
        posed, metrics = started.taken.posed, dict(started.taken.metrics)
        if self._config.rollout.server.overlap:
            metrics["staleness"] = self._actor.policy.version - started.version
            self._ahead = self._start(step + 1, count, clock) if step < self._config.train.steps else None
        with clock("reward"):
            groups = self._actor.score(posed, sampled)
        own = {key: Drawn(posed[key], each, groups[key]) for key, each in zip(posed, sampled, strict=True)}
        if self._settings.temporal:
            with clock("rollout"):
                contrast_with_shuffled_frames(self._actor, own, self._settings.temporal)
        if self._settings.inject_target:
            with clock("reward"):
                inject_targets(self._actor, own)
        return started.taken, own, metrics

    def _start(self, step: int, count: int, clock: Stopwatch) -> _Started:
        settings, taken = self._config.rollout, self._take(step, count, clock)
        with clock("rollout"):
            wait = self._actor.start(taken.posed, settings.group_size, settings.temperature, "train")
        return _Started(taken, wait, self._actor.policy.version)

    def _compared(self, own: Mapping[int, Group]) -> dict[int, Group]:
        """Every rank runs `score_batch`, so that a task's state stays the same on all. The leader's rewards count."""
        actor = self._actor
        pooled = actor.pooled(
            own, lambda group: type(actor.tasks[group.sample.task]).score_batch is not Task.score_batch
        )
        with actor.cluster.sync_errors():
            groups = actor.scorer.compare(list(pooled.values()))
        for group, completions in zip(
            groups, actor.cluster.broadcast([each.completions for each in groups]), strict=True
        ):
            group.completions = completions
        return dict(zip(pooled, groups, strict=True))

    def _rollout(self, drawn: Drawn, group: Group) -> Rollout:
        completions = [
            replace(each, trained=(False,) * len(each.ids))
            if each.truncated and self._settings.mask_truncated
            else each
            for each in drawn.sampled
        ]
        return Rollout(drawn.posed.prompt, completions, [each.advantage for each in group.completions])
