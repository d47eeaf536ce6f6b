"""Policy losses. Each is a plain function of every token's log-prob and entropy, which the fused LM head calls.

To add a loss, write a surrogate like `_clip`, list it in `_SURROGATES`, and add its name to `AlgorithmConfig.loss`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from mmrl.config.algorithm import AlgorithmConfig

_LARGEST_LOG_RATIO = 20.0  # keeps exp() finite
_LARGEST_DRIFT = 2.0


@dataclass(frozen=True)
class PolicyLoss:
    """The loss of one micro-batch: a surrogate with importance weights, a KL term and an entropy bonus.

    Each tensor has one value for each trained token.
    """

    settings: AlgorithmConfig
    advantages: Tensor
    weights: Tensor  # the token's share of the step's loss
    sequences: Tensor  # the number of the token's completion
    lengths: Tensor  # the number of trained tokens in its completion
    old_logprobs: Tensor | None = None  # None, or NaN for one token, where the weights have not moved since sampling
    reference_logprobs: Tensor | None = None
    sampler_logprobs: Tensor | None = None  # NaN for a token that was not sampled in this step
    importance_cap: float | None = None  # set where the sampler's kernels are not the trainer's
    mask: Tensor | None = None  # false where the surrogate is left out

    @property
    def needs_whole_sequences(self) -> bool:
        """Tells whether a token's loss depends on other tokens, so that it cannot be computed chunk by chunk."""
        return self.settings.ratio != "token" and self.old_logprobs is not None

    def __call__(self, logprobs: Tensor, entropy: Tensor, rows: slice) -> Tensor:
        """Returns each token's weighted loss. The log-probs and the entropy are those of the tokens in `rows`."""
        settings = self.settings
        detached = logprobs.detach()
        # This is 0, but carries each token's own gradient. So a ratio for a whole sequence can be a constant.
        gradient_path = logprobs - detached
        if settings.ratio == "sequence_sum":
            gradient_path = gradient_path * self.lengths[rows]
        log_ratio = _bounded(self._log_ratio(detached, rows) + gradient_path)
        loss = _SURROGATES[settings.loss](log_ratio, detached + gradient_path, self.advantages[rows], settings)
        if self.mask is not None:
            loss = loss * self.mask[rows]
        if self.importance_cap and self.sampler_logprobs is not None:
            gap = (self._old_logprobs(detached, rows) - self.sampler_logprobs[rows]).nan_to_num(0.0)
            loss = loss * gap.exp().clamp(max=self.importance_cap)
        if self.reference_logprobs is not None:
            loss = loss + settings.kl_coef * kl_estimate(logprobs, self.reference_logprobs[rows])
        if settings.entropy_coef:
            loss = loss - settings.entropy_coef * entropy
        return loss * self.weights[rows]

    def beyond_the_clip(self, logprobs: Tensor) -> Tensor:
        """Returns which tokens have a ratio outside the clip range."""
        ratio = _bounded(self._log_ratio(logprobs, slice(None))).exp()
        return (ratio < 1 - self.settings.clip_low) | (ratio > 1 + self.settings.clip_high)

    def _old_logprobs(self, logprobs: Tensor, rows: slice) -> Tensor:
        if self.old_logprobs is None:
            return logprobs
        return torch.where(self.old_logprobs[rows].isnan(), logprobs, self.old_logprobs[rows])

    def _log_ratio(self, logprobs: Tensor, rows: slice) -> Tensor:
        """Returns log(policy / old policy) for each token, or for each token's whole sequence."""
        by_token = logprobs - self._old_logprobs(logprobs, rows)
        if not self.needs_whole_sequences:
            return by_token
        sequences = self.sequences[rows]
        sums = by_token.new_zeros(len(self.sequences)).index_add_(0, sequences, by_token)[sequences]
        return sums / self.lengths[rows] if self.settings.ratio == "sequence_mean" else sums


def token_weights(aggregation: str, lengths: Tensor, tokens: int, completions: int, max_new_tokens: int) -> Tensor:
    """Returns each token's share of the step's loss. `tokens` and `completions` are counted over all ranks."""
    divisors: dict[str, Tensor | int] = {
        "token": tokens,
        "sequence": completions * lengths,
        "constant": completions * max_new_tokens,
    }
    return torch.ones_like(lengths) / divisors[aggregation]


def kl_estimate(logprobs: Tensor, reference: Tensor) -> Tensor:
    """Returns Schulman's k3 estimate of KL(policy, reference), which is never negative."""
    log_ratio = _bounded(reference - logprobs)
    return log_ratio.expm1() - log_ratio


def _clip(log_ratio: Tensor, logprobs: Tensor, advantages: Tensor, settings: AlgorithmConfig) -> Tensor:
    """Returns PPO's clipped surrogate, which GRPO, DAPO and GSPO use too."""
    ratio = log_ratio.exp()
    unclipped = ratio * advantages
    clipped = ratio.clamp(1 - settings.clip_low, 1 + settings.clip_high) * advantages
    return -torch.minimum(unclipped, clipped)


def _cispo(log_ratio: Tensor, logprobs: Tensor, advantages: Tensor, settings: AlgorithmConfig) -> Tensor:
    """Clips the importance weight and not the update, so that no token loses its gradient."""
    weight = log_ratio.detach().exp().clamp(1 - settings.clip_low, 1 + settings.clip_high)
    return -weight * advantages * logprobs


def _sapo(log_ratio: Tensor, logprobs: Tensor, advantages: Tensor, settings: AlgorithmConfig) -> Tensor:
    """Replaces the clip with a sigmoid gate, whose temperature depends on the sign of the advantage."""
    positive, negative = (log_ratio.new_full((), value) for value in settings.sapo_temperatures)
    temperature = torch.where(advantages > 0, positive, negative)
    return -4 / temperature * torch.sigmoid(temperature * log_ratio.expm1()) * advantages


def _cpgd(log_ratio: Tensor, logprobs: Tensor, advantages: Tensor, settings: AlgorithmConfig) -> Tensor:
    """Clips the log of the ratio, and pulls the policy towards the one that sampled."""
    lowest = math.log1p(-settings.clip_low) if settings.clip_low < 1 else -math.inf
    highest = math.log1p(settings.clip_high)
    clipped = torch.where(advantages > 0, log_ratio.clamp(max=highest), log_ratio.clamp(min=lowest))
    old_logprobs = (logprobs - log_ratio).detach()
    drift = log_ratio.detach().expm1().clamp(max=_LARGEST_DRIFT)
    return -advantages * (old_logprobs + clipped) + settings.drift_coef * drift * logprobs


def _sft(log_ratio: Tensor, logprobs: Tensor, advantages: Tensor, settings: AlgorithmConfig) -> Tensor:
    """Returns the cross-entropy, since every demonstration has an advantage of 1."""
    return -advantages * logprobs


def _bounded(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-_LARGEST_LOG_RATIO, _LARGEST_LOG_RATIO)


# The keys are the values of `algorithm.loss`. Completions with an advantage of 0 are left out of the training pass, so
# a loss that gives them a gradient must say so in `AlgorithmConfig.needs_every_token`.
_SURROGATES: dict[str, Callable[[Tensor, Tensor, Tensor, AlgorithmConfig], Tensor]] = {
    "clip": _clip,
    "cispo": _cispo,
    "sapo": _sapo,
    "cpgd": _cpgd,
    "sft": _sft,
}
