"""The gradient of one step's GRPO loss."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from mmrl.algorithms.losses import ClippedLoss, kl_estimate
from mmrl.config.schema import Config
from mmrl.distributed.balance import balanced
from mmrl.distributed.cluster import Cluster
from mmrl.models.policy import Policy
from mmrl.reporting.console import notice
from mmrl.training.lockstep import padded
from mmrl.training.packing import Piece, Rollout, loss_rows, pack
from mmrl.training.passes import MicroBatch, run_pass
from mmrl_kernels.softmax import Tokens


@dataclass(frozen=True)
class Gradient:
    metrics: dict[str, float]
    logprobs: Tensor  # of the tokens that this rank computed


class GradientPass:
    """Each rank adds its share of the gradient of the loss's mean over all the step's completion tokens."""

    def __init__(self, policy: Policy, config: Config, cluster: Cluster, foreign_sampler: bool = False) -> None:
        self._policy, self._config, self._cluster, self._foreign = policy, config, cluster, foreign_sampler
        self._budget = config.train.micro_batch_tokens

    def run(self, rollouts: Sequence[Rollout], zero_gradients: Callable[[], None]) -> Gradient:
        # Skipped completions still count, so that skipping them changes nothing.
        tokens = sum(sum(completion.trained) for rollout in rollouts for completion in rollout.completions)
        total = max(1, sum(self._cluster.gather(tokens)))
        separate = sum(len(each.prompt) + len(one.ids) - 1 for each in rollouts for one in each.completions)
        rollouts = balanced(self._cluster, rollouts, lambda rollout: _size(self._pack([rollout])))
        while True:
            batches = self._pack(rollouts) or self._probe(rollouts)
            filled = padded(batches, self._policy, self._cluster) if self._policy.sharding.lockstep else batches
            zero_gradients()
            try:
                sums, logprobs = self._accumulate(filled, total)
                break
            except torch.OutOfMemoryError:
                if not self._shrink(rollouts, batches):
                    raise
            torch.cuda.empty_cache()
        counts = {"computed": _size(batches), "separate": separate}
        return Gradient(self._metrics(self._cluster.gather(sums | counts)), logprobs)

    def _accumulate(self, packed: Sequence[Sequence[Piece]], total: int) -> tuple[dict[str, float], Tensor]:
        if not packed:
            return {}, torch.empty(0)
        batches, kl_coef = list(map(self._micro_batch, packed)), self._config.algorithm.kl_coef
        references = self._reference_logprobs(batches) if kl_coef else []
        losses = [
            ClippedLoss(
                batch.rows.advantages,
                batch.rows.copies / total,
                reference_logprobs=references[number] if kl_coef else None,
                kl_coef=kl_coef,
                sampler_logprobs=batch.rows.sampler_logprobs,
                importance_cap=self._importance_cap,
            )
            for number, batch in enumerate(batches)
        ]
        with torch.enable_grad():
            outputs = run_pass(self._policy, batches, losses)

        copies = torch.cat([batch.rows.copies for batch in batches])
        logprobs = torch.cat([output.logprobs for output in outputs])
        gaps, cap = logprobs - torch.cat([batch.rows.sampler_logprobs for batch in batches]), self._importance_cap
        per_token = {
            "entropy": torch.cat([output.entropy for output in outputs]),
            "logprob_gap": gaps.abs(),
            **({"kl": kl_estimate(logprobs, torch.cat(references))} if kl_coef else {}),
            **({"importance_capped": gaps.exp() > cap} if cap else {}),
        }
        sums = {name: (values * copies).sum() for name, values in per_token.items()}
        sums |= {"copies": copies.sum(), "loss": torch.stack([output.loss for output in outputs]).sum()}
        return dict(zip(sums, torch.stack([each.float() for each in sums.values()]).tolist(), strict=True)), logprobs

    def _metrics(self, by_rank: Sequence[dict[str, float]]) -> dict[str, float]:
        sums = Counter[str]()
        for own in by_rank:
            sums.update(own)
        metrics: dict[str, float] = {"loss": float(sums.pop("loss", 0)), "tokens/computed": sums.pop("computed")}
        metrics["tokens/saved"] = sums.pop("separate") - metrics["tokens/computed"]
        if len(by_rank) > 1:
            metrics["tokens/busiest_rank"] = max(own["computed"] for own in by_rank)
        if copies := sums.pop("copies", 0):
            metrics |= {name: value / copies for name, value in sums.items()}
            self._check_gap(metrics["logprob_gap"])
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

    @property
    def _importance_cap(self) -> float | None:
        return self._config.rollout.importance_cap if self._foreign else None

    def _pack(self, rollouts: Sequence[Rollout]) -> list[list[Piece]]:
        return pack(rollouts, self._budget, skip_zero_advantage=not self._config.algorithm.kl_coef)

    def _probe(self, rollouts: Sequence[Rollout]) -> list[list[Piece]]:
        """Broken weights write nonsense and so give flat groups, which would otherwise never show their gap."""
        first = [replace(each, completions=each.completions[:1], advantages=[0.0]) for each in rollouts[:1]]
        return pack(first if self._foreign else [], self._budget, skip_zero_advantage=False)

    def _shrink(self, rollouts: Sequence[Rollout], batches: Sequence[Sequence[Piece]]) -> bool:
        """Halves the token budget, unless other ranks are waiting inside this pass or nothing can be split further."""
        largest = max((_size([batch]) for batch in batches), default=0)
        if self._policy.sharding.lockstep or len(pack(rollouts, 1, not self._config.algorithm.kl_coef)) <= len(batches):
            return False
        self._budget = max(1, min(self._budget, largest) // 2)
        notice(f"Out of memory; going on with train.micro_batch_tokens={self._budget}.", from_any_rank=True)
        return True

    def _micro_batch(self, pieces: Sequence[Piece]) -> MicroBatch:
        rows, settings = loss_rows(pieces, self._policy.device), self._config.rollout
        early = (rows.offsets < settings.min_new_tokens).to(torch.int8)
        return MicroBatch(pieces, rows, Tokens(rows.ids, early, self._policy.bans, settings.temperature))

    @torch.no_grad()
    def _reference_logprobs(self, batches: Sequence[MicroBatch]) -> list[Tensor]:
        with self._policy.reference() as reference:
            outputs = run_pass(reference, batches, [lambda logprobs, _entropy, _rows: logprobs] * len(batches))
        return [output.logprobs for output in outputs]


def _size(batches: Sequence[Sequence[Piece]]) -> int:
    return sum(len(piece) for batch in batches for piece in batch)
