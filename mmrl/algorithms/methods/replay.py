"""Trains again on recent groups with large advantages, as Skywork R1V2's selective sample buffer does."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from random import Random
from statistics import fmean

from pydantic import BaseModel

from mmrl.config.algorithm import ReplayConfig
from mmrl.core.console import notice
from mmrl.core.errors import UserError
from mmrl.distributed.cluster import Cluster
from mmrl.inference.sampling import Sampled
from mmrl.learner.packing import Rollout
from mmrl.models.family import EncodedPrompt
from mmrl.rollout.loader import Draw, TrainingFeed


class Stored(BaseModel):
    """Holds no pixels, since its draw is enough to pose the prompt again. So it is small, and any rank can take it."""

    step: int
    draw: Draw
    fingerprint: str  # of the prompt
    completions: list[Sampled]
    advantages: list[float]

    @property
    def priority(self) -> float:
        return fmean(map(abs, self.advantages))


class Replay:
    def __init__(self, settings: ReplayConfig, feed: TrainingFeed, cluster: Cluster, seed: int) -> None:
        self._settings, self._feed, self._cluster, self._seed = settings, feed, cluster, seed

    def recall(self, buffer: Sequence[Stored], step: int) -> list[Rollout]:
        """This rank's share of a sample without replacement, in proportion to priority."""
        rng, cluster = Random(f"replay {self._seed} {step}"), self._cluster
        chosen = sorted(buffer, key=lambda each: rng.expovariate(each.priority))[: self._settings.groups]
        return [each for each in map(self._posed_again, chosen[cluster.rank :: cluster.size]) if each]

    def updated(
        self, buffer: Sequence[Stored], step: int, own: Mapping[int, Rollout], draws: Mapping[int, Draw]
    ) -> list[Stored]:
        new = {key: _stored(step, draws[key], rollout) for key, rollout in own.items() if any(rollout.advantages)}
        young = [each for each in buffer if step - each.step < self._settings.max_age]
        ranked = sorted([*self._cluster.merge(new).values(), *young], key=lambda each: each.priority, reverse=True)
        return ranked[: self._settings.capacity]

    def _posed_again(self, stored: Stored) -> Rollout | None:
        try:
            posed = self._feed.pose_again(stored.draw)
            if _fingerprint(posed.prompt) != stored.fingerprint:
                raise UserError(f"{posed.sample.origin}: its prompt has changed; a task should draw only from `rng`")
        except UserError as error:
            notice(f"Not replaying {error}", from_any_rank=True)
            return None
        return Rollout(posed.prompt, stored.completions, stored.advantages)


def _stored(step: int, draw: Draw, rollout: Rollout) -> Stored:
    aged = [each if each.origin == "given" else replace(each, origin="replayed") for each in rollout.completions]
    fingerprint, advantages = _fingerprint(rollout.prompt), list(rollout.advantages)
    return Stored(step=step, draw=draw, fingerprint=fingerprint, completions=aged, advantages=advantages)


def _fingerprint(prompt: EncodedPrompt) -> str:
    return hashlib.sha256(prompt.media_key + prompt.ids.numpy().tobytes()).hexdigest()
