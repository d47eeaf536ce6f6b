"""The gradient of one update: shared out over the ranks, and split to fit in memory."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from torch import Tensor

from mmrl.config.schema import Config
from mmrl.core.console import notice
from mmrl.distributed.balance import balanced
from mmrl.distributed.cluster import Cluster
from mmrl.learner.lockstep import padded
from mmrl.learner.objective import Objective
from mmrl.learner.packing import Piece, Rollout, pack
from mmrl.learner.passes import MicroBatch, run_pass
from mmrl.learner.train_batch import Lesson, TokenValues
from mmrl.models.policy import Policy

_Result = TypeVar("_Result")
_OF_THE_SAMPLER = "logprob_gap", "importance_capped"


@dataclass(frozen=True)
class Gradient:
    metrics: dict[str, float]
    logprobs: Tensor  # of the tokens that this rank computed
    lesson: Lesson


class GradientPass:
    """Each rank adds its share of the gradient of the whole step's loss."""

    def __init__(self, policy: Policy, config: Config, cluster: Cluster, foreign_sampler: bool = False) -> None:
        self._policy, self._config, self._cluster, self._foreign = policy, config, cluster, foreign_sampler
        self._objective = Objective(policy, config, cluster, foreign_sampler)
        self._budget, self._skips = config.train.micro_batch_tokens, not config.algorithm.needs_every_token

    def run(self, rollouts: Sequence[Rollout], zero_gradients: Callable[[], None]) -> Gradient:
        own = [completion for rollout in rollouts for completion in rollout.completions]
        tokens, completions = zip(
            *self._cluster.all_gather((sum(sum(each.trained) for each in own), len(own))), strict=True
        )
        separate = sum(len(each.prompt) + len(one.ids) - 1 for each in rollouts for one in each.completions)
        rollouts = balanced(self._cluster, rollouts, lambda each: _size(pack([each], self._budget, self._skips)))
        lesson = Lesson(rollouts, max(1, sum(tokens)), max(1, sum(completions)), separate)
        self._pack(lesson)
        return self.repeat(lesson, zero_gradients)

    def repeat(self, lesson: Lesson, zero_gradients: Callable[[], None]) -> Gradient:
        """On the weights as they are now."""

        def measure(batches: Sequence[MicroBatch]) -> tuple[Sequence[MicroBatch], TokenValues | None]:
            return batches, self._objective.entropies(batches)

        def accumulate(batches: Sequence[MicroBatch]) -> tuple[dict[str, float], Tensor]:
            zero_gradients()
            return self._accumulate(lesson, batches, entropies, threshold) if batches else ({}, torch.empty(0))

        measured, entropies = self._fitting(lesson, measure)
        threshold = self._objective.entropy_threshold(measured, entropies)
        sums, logprobs = self._fitting(lesson, accumulate, measured)
        counts = {"computed": _size(lesson.batches), "separate": lesson.separate}
        metrics = self._metrics(self._cluster.all_gather(sums | counts), is_first=not lesson.passes)
        lesson.passes += 1
        return Gradient(metrics, logprobs, lesson)

    def _accumulate(
        self, lesson: Lesson, batches: Sequence[MicroBatch], entropies: TokenValues | None, threshold: float
    ) -> tuple[dict[str, float], Tensor]:
        losses = self._objective.losses(lesson, batches, entropies, threshold)
        with torch.enable_grad():
            outputs = run_pass(self._policy, batches, losses)
        self._objective.remember(lesson, batches, outputs)
        found = [
            item
            for each in map(self._objective.sums, (each.rows for each in batches), losses, outputs)
            for item in each.items()
        ]
        sums = Counter[str]()
        for (name, _), value in zip(found, torch.stack([value.float() for _, value in found]).tolist(), strict=True):
            sums[name] += value
        return dict(sums), torch.cat([output.logprobs for output in outputs])

    def _fitting(
        self, lesson: Lesson, work: Callable[[Sequence[MicroBatch]], _Result], batches: Sequence[MicroBatch] = ()
    ) -> _Result:
        """Tries again with smaller micro-batches for as long as memory runs out."""
        while True:
            try:
                return work(batches or list(map(self._objective.micro_batch, lesson.batches)))
            except torch.OutOfMemoryError:
                if not self._shrink(lesson):
                    raise
            batches = ()
            torch.cuda.empty_cache()

    def _metrics(self, by_rank: Sequence[dict[str, float]], is_first: bool) -> dict[str, float]:
        sums = Counter[str]()
        for own in by_rank:
            sums.update(own)
        metrics: dict[str, float] = {"loss": float(sums.pop("loss", 0)), "tokens/computed": sums.pop("computed")}
        metrics["tokens/saved"] = sums.pop("separate") - metrics["tokens/computed"]
        if len(by_rank) > 1:
            metrics["tokens/busiest_rank"] = max(own["computed"] for own in by_rank)
        tokens, fresh = sums.pop("tokens", 0), sums.pop("fresh", 0) * is_first
        counts = {name: fresh if name in _OF_THE_SAMPLER else tokens for name in sums}
        metrics |= {name: sums[name] / count for name, count in counts.items() if count}
        self._check_gap(metrics.get("logprob_gap", 0.0))
        return metrics

    def _check_gap(self, gap: float) -> None:
        settings = self._config.rollout
        # A low temperature scales errors too. A gap that is not a number comes with a gradient that is skipped.
        if gap <= settings.max_logprob_gap / min(1.0, settings.temperature) or math.isnan(gap):
            return
        cause = (
            "vLLM has not got the trainer's weights, or prepares media or positions in another way. Read its warnings "
            "above, and compare with rollout.backend=builtin"
            if self._foreign
            else "They do not see the same weights, media or positions. Try model.dtype=float32 to rule out rounding"
        )
        lag = " With overlap, one update's change counts too; lower train.learning_rate." * settings.server.overlap
        raise RuntimeError(
            f"sampler and trainer log-probs differ by {gap:.2f} per token, which is over rollout.max_logprob_gap, so "
            f"no update was made. {cause}.{lag}"
        )

    def _pack(self, lesson: Lesson) -> None:
        batches = pack(lesson.rollouts, self._budget, self._skips) or self._probe(lesson.rollouts)
        lesson.batches = padded(batches, self._policy, self._cluster) if self._policy.sharding.lockstep else batches

    def _probe(self, rollouts: Sequence[Rollout]) -> list[list[Piece]]:
        """Broken weights write nonsense and so give flat groups, which would otherwise never show their gap."""
        first = [replace(each, completions=each.completions[:1], advantages=[0.0]) for each in rollouts[:1]]
        return pack(first if self._foreign else [], self._budget, skip_zero_advantage=False)

    def _shrink(self, lesson: Lesson) -> bool:
        """Halves the token budget, unless other ranks are waiting inside this pass or nothing can be split further."""
        largest = max((_size([batch]) for batch in lesson.batches), default=0)
        if self._policy.sharding.lockstep or len(pack(lesson.rollouts, 1, self._skips)) <= len(lesson.batches):
            return False
        self._budget = max(1, min(self._budget, largest) // 2)
        notice(f"Out of memory; going on with train.micro_batch_tokens={self._budget}.", from_any_rank=True)
        self._pack(lesson)
        return True


def _size(batches: Sequence[Sequence[Piece]]) -> int:
    return sum(len(piece) for batch in batches for piece in batch if not piece.is_filler)
