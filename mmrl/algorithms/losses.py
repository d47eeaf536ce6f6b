"""Token-level losses, in the form that the fused head takes."""

from dataclasses import dataclass

import torch
from torch import Tensor

_LARGEST_LOG_RATIO = 20.0  # keeps exp() finite


@dataclass(frozen=True)
class ClippedLoss:
    """GRPO's clipped surrogate, plus an optional KL term. Each tensor has one value for each token."""

    advantages: Tensor
    weights: Tensor  # the token's share of the step's loss
    old_logprobs: Tensor | None = None  # None when the weights have not moved since sampling
    reference_logprobs: Tensor | None = None
    kl_coef: float = 0.0
    clip: float = 0.2
    sampler_logprobs: Tensor | None = None
    importance_cap: float | None = None  # makes up for a sampler that is not quite the policy, token by token

    def __call__(self, logprobs: Tensor, entropy: Tensor, rows: slice) -> Tensor:
        old = logprobs.detach() if self.old_logprobs is None else self.old_logprobs[rows]
        ratio, advantages = _bounded(logprobs - old).exp(), self.advantages[rows]
        loss = -torch.minimum(ratio * advantages, ratio.clamp(1 - self.clip, 1 + self.clip) * advantages)
        if self.importance_cap and self.sampler_logprobs is not None:
            loss = loss * (old - self.sampler_logprobs[rows]).exp().clamp(max=self.importance_cap)
        if self.reference_logprobs is not None:
            loss = loss + self.kl_coef * kl_estimate(logprobs, self.reference_logprobs[rows])
        return loss * self.weights[rows]


def kl_estimate(logprobs: Tensor, reference: Tensor) -> Tensor:
    """Schulman's k3 estimate of KL(policy, reference), which is never negative."""
    log_ratio = _bounded(reference - logprobs)
    return log_ratio.expm1() - log_ratio


def _bounded(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-_LARGEST_LOG_RATIO, _LARGEST_LOG_RATIO)
