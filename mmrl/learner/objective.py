"""Sets up each micro-batch's loss, with the passes that it needs beforehand, and sums up what came of it."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from mmrl.algorithms.losses import PolicyLoss, kl_estimate, token_weights
from mmrl.config.schema import Config
from mmrl.distributed.cluster import Cluster
from mmrl.learner.packing import LossRows, Piece, loss_rows
from mmrl.learner.passes import MicroBatch, measure
from mmrl.learner.train_batch import Lesson, TokenValues
from mmrl.models.policy import Policy
from mmrl_kernels.fused_head import HeadOutput
from mmrl_kernels.softmax import Tokens


class Objective:
    def __init__(self, policy: Policy, config: Config, cluster: Cluster, foreign_sampler: bool) -> None:
        self._policy, self._config, self._cluster, self._settings = policy, config, cluster, config.algorithm
        self._importance_cap = config.rollout.importance_cap if foreign_sampler else None

    def micro_batch(self, pieces: Sequence[Piece]) -> MicroBatch:
        """With the distribution that was sampled from, or for supervised learning the model's own."""
        rows, rollout = loss_rows(pieces, self._policy.device), self._config.rollout
        shortest, temperature = (0, 1.0) if self._settings.supervised else (rollout.min_new_tokens, rollout.temperature)
        # A given completion may end sooner than a sampled one could.
        early = (rows.offsets < shortest) & (self._policy.bans[rows.ids] == 0)
        return MicroBatch(pieces, rows, Tokens(rows.ids, early.to(torch.int8), self._policy.bans, temperature))

    def entropies(self, batches: Sequence[MicroBatch]) -> TokenValues | None:
        if self._settings.high_entropy_share == 1 or not batches:
            return None
        return _by_token(batches, [output.entropy for output in measure(self._policy, batches)])

    def entropy_threshold(self, batches: Sequence[MicroBatch], entropies: TokenValues | None) -> float:
        """Over the tokens of all ranks, so that it does not depend on how the step is split."""
        if self._settings.high_entropy_share == 1:
            return 0.0
        own = [
            entropies.of(batch.pieces).repeat_interleave(batch.rows.copies).cpu().numpy()
            for batch in batches
            if entropies
        ]
        values = [each for rank in self._cluster.all_gather(own) for each in rank if len(each)]
        return float(np.quantile(np.concatenate(values), 1 - self._settings.high_entropy_share)) if values else 0.0

    def losses(
        self, lesson: Lesson, batches: Sequence[MicroBatch], entropies: TokenValues | None, threshold: float
    ) -> list[PolicyLoss]:
        if self._settings.kl_coef and not lesson.reference_logprobs:
            with self._policy.reference() as reference:
                lesson.reference_logprobs = _by_token(batches, [each.logprobs for each in measure(reference, batches)])
        totals = lesson.tokens, lesson.completions, self._config.rollout.max_new_tokens
        return [
            PolicyLoss(
                self._settings,
                batch.rows.advantages,
                batch.rows.copies * token_weights(self._settings.aggregation, batch.rows.lengths, *totals),
                batch.rows.sequences,
                batch.rows.lengths,
                lesson.old_logprobs.of(batch.pieces) if lesson.old_logprobs else _replayed_logprobs(batch),
                lesson.reference_logprobs.of(batch.pieces) if lesson.reference_logprobs else None,
                batch.rows.sampler_logprobs.where(batch.rows.fresh, torch.nan),
                self._importance_cap,
                entropies.of(batch.pieces) >= threshold if entropies else None,
            )
            for batch in batches
        ]

    def remember(self, lesson: Lesson, batches: Sequence[MicroBatch], outputs: Sequence[HeadOutput]) -> None:
        """Later ratios are against the trainer's own first log-probs, so a sampler's rounding is never clipped."""
        if self._settings.updates_per_rollout > 1 and not lesson.old_logprobs:
            found = zip((batch.rows for batch in batches), outputs, strict=True)
            lesson.old_logprobs = _by_token(
                batches, [rows.sampler_logprobs.where(rows.replayed, output.logprobs) for rows, output in found]
            )

    def sums(self, rows: LossRows, loss: PolicyLoss, output: HeadOutput) -> dict[str, Tensor]:
        """Each figure's sum over one micro-batch. Those of the sampler cover the `fresh` tokens only."""
        gaps, cap = (output.logprobs - rows.sampler_logprobs) * rows.fresh, self._importance_cap
        per_token = {
            "tokens": torch.ones_like(gaps),
            "fresh": rows.fresh,
            "entropy": output.entropy,
            "logprob_gap": gaps.abs(),
        }
        if loss.reference_logprobs is not None:
            per_token["kl"] = kl_estimate(output.logprobs, loss.reference_logprobs)
        if cap:
            per_token["importance_capped"] = gaps.exp() > cap
        if loss.old_logprobs is not None and not self._settings.supervised:
            per_token["clipped"] = loss.beyond_the_clip(output.logprobs)
        return {name: (rows.copies * values).sum() for name, values in per_token.items()} | {"loss": output.loss}


def _replayed_logprobs(batch: MicroBatch) -> Tensor | None:
    if not any(each.sampled.origin == "replayed" for piece in batch.pieces for each in piece.completions):
        return None
    return batch.rows.sampler_logprobs.where(batch.rows.replayed, torch.nan)


def _by_token(batches: Sequence[MicroBatch], values: Sequence[Tensor]) -> TokenValues:
    return TokenValues([batch.pieces for batch in batches], values)
