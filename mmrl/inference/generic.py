"""Rollout for models outside our families, through transformers' own `generate`."""

from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import GenerationConfig

from mmrl.inference.sampling import Groups, Sampled, Sampler, Sampling, finish, uniform_dtype
from mmrl.models.family import EncodedPrompt
from mmrl.models.policy import Policy
from mmrl_kernels.sampling import Distribution, torch_sample


class GenericSampler(Sampler):
    def __init__(self, policy: Policy) -> None:
        self._policy = policy

    @torch.no_grad()
    def generate(self, prompts: Sequence[EncodedPrompt], sampling: Sampling) -> Groups:
        model = self._policy.model
        recomputing = [module for module in model.modules() if module.training]
        # `generate` fills unset options from the checkpoint's, and checkpointed layers can drop its cache.
        shipped, model.generation_config = model.generation_config, GenerationConfig()
        model.eval()
        try:
            return [self._group(prompt, sampling, number) for number, prompt in enumerate(prompts)]
        finally:
            model.generation_config = shipped
            for module in recomputing:
                module.training = True

    def _group(self, prompt: EncodedPrompt, sampling: Sampling, number: int) -> list[Sampled]:
        policy = self._policy
        uniforms = sampling.uniforms(number).to(uniform_dtype(policy.device)).to(policy.device)
        drawn: list[tuple[Tensor, Tensor]] = []

        def choose(_: Tensor, logits: Tensor) -> Tensor:
            """Draws from our distribution, and leaves `generate` no other choice."""
            too_short = policy.bans.new_full((len(logits),), len(drawn) < sampling.min_new_tokens)
            distribution = Distribution(logits, too_short, policy.bans, sampling.temperature)
            drawn.append(torch_sample(distribution, uniforms[len(drawn)]))
            return torch.full_like(logits, -torch.inf).scatter_(1, drawn[-1][0][:, None], 0.0)

        settings = GenerationConfig(
            do_sample=True,
            num_return_sequences=sampling.group_size,
            max_new_tokens=sampling.max_new_tokens,
            eos_token_id=policy.end_ids,
            pad_token_id=policy.end_ids[0],
        )
        inputs = prompt.inputs_for(policy.device, policy.dtype)
        policy.model.generate(**inputs, generation_config=settings, logits_processor=[choose])
        ids, logprobs = (torch.stack(column, dim=1).tolist() for column in zip(*drawn, strict=True))
        return [finish(*row, policy.end_ids) for row in zip(ids, logprobs, strict=True)]
