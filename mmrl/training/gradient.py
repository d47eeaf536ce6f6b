"""The gradient of one step's GRPO loss."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from mmrl.algorithms.losses import ClippedLoss, kl_estimate
from mmrl.config.schema import Config
from mmrl.models.policy import Policy
from mmrl.training.packing import Rollout, loss_rows, pack
from mmrl.training.passes import MicroBatch, run_pass
from mmrl_kernels.softmax import Tokens

# Mean |sampler - trainer| per token. Rounding in bf16 gives under 0.1, wrong positions or weights give several.
_LARGEST_LOGPROB_GAP = 0.5


@dataclass(frozen=True)
class Gradient:
    metrics: dict[str, float]
    logprobs: Tensor  # of the tokens that were computed


def accumulate_gradient(policy: Policy, rollouts: Sequence[Rollout], config: Config) -> Gradient:
    """Adds to the weights' gradients that of the loss's mean over all the step's completion tokens."""
    kl_coef = config.algorithm.kl_coef
    batches = _micro_batches(policy, rollouts, config)
    metrics = {"loss": 0.0, "tokens/computed": sum(len(piece) for batch in batches for piece in batch.pieces)}
    if not batches:
        return Gradient(metrics, torch.empty(0))
    # Skipped completions still count, so that skipping them changes nothing.
    total = sum(sum(completion.trained) for rollout in rollouts for completion in rollout.completions)
    references = _reference_logprobs(policy, batches) if kl_coef else []
    losses = [
        ClippedLoss(batch.rows.advantages, batch.rows.copies / total, None, references[n] if kl_coef else None, kl_coef)
        for n, batch in enumerate(batches)
    ]
    with torch.enable_grad():
        outputs = run_pass(policy, batches, losses)

    copies = torch.cat([batch.rows.copies for batch in batches])
    logprobs = torch.cat([output.logprobs for output in outputs])
    per_token = {
        "entropy": torch.cat([output.entropy for output in outputs]),
        "logprob_gap": (logprobs - torch.cat([batch.rows.sampler_logprobs for batch in batches])).abs(),
        **({"kl": kl_estimate(logprobs, torch.cat(references))} if kl_coef else {}),
    }
    metrics["loss"] = float(torch.stack([output.loss for output in outputs]).sum())
    metrics |= {name: float((values * copies).sum() / copies.sum()) for name, values in per_token.items()}
    if metrics["logprob_gap"] > _LARGEST_LOGPROB_GAP / min(1.0, config.rollout.temperature):  # it scales errors too
        raise RuntimeError(
            f"sampler and trainer log-probs differ by {metrics['logprob_gap']:.2f} per token, so they do not see the "
            "same weights, media or positions. No update was made. Try model.dtype=float32 to rule out rounding."
        )
    return Gradient(metrics, logprobs)


def _micro_batches(policy: Policy, rollouts: Sequence[Rollout], config: Config) -> list[MicroBatch]:
    batches = []
    for pieces in pack(rollouts, config.train.micro_batch_tokens, skip_zero_advantage=not config.algorithm.kl_coef):
        rows = loss_rows(pieces, policy.device)
        early = (rows.offsets < config.rollout.min_new_tokens).to(torch.int8)
        batches.append(MicroBatch(pieces, rows, Tokens(rows.ids, early, policy.bans, config.rollout.temperature)))
    return batches


@torch.no_grad()
def _reference_logprobs(policy: Policy, batches: Sequence[MicroBatch]) -> list[Tensor]:
    with policy.reference() as reference:
        outputs = run_pass(reference, batches, [lambda logprobs, _entropy, _rows: logprobs] * len(batches))
    return [output.logprobs for output in outputs]
