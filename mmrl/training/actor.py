"""Samples and scores groups, for training and for evaluation alike."""

import hashlib
from collections.abc import Sequence

import torch

from mmrl.config.schema import Config
from mmrl.data.routing import Router
from mmrl.group import Completion, Group
from mmrl.models.loading import load_family
from mmrl.models.policy import Policy
from mmrl.rollout.builtin import BuiltinRollout
from mmrl.rollout.generic import GenericRollout
from mmrl.rollout.sampling import Sampled, Sampling
from mmrl.scoring.scorer import Scorer
from mmrl.training.posing import Posed, prompt_limit


class Actor:
    def __init__(self, config: Config, router: Router) -> None:
        self.config, self.tasks = config, router.tasks
        self.family = load_family(config.model)
        prompt_limit(self.family, config)
        self.policy = Policy(self.family, config)
        self.scorer = Scorer(router.tasks)
        self._rollout = (
            BuiltinRollout(self.policy, config.rollout.batch_size, config.train.micro_batch_tokens)
            if self.policy.shares_prompts
            else GenericRollout(self.policy)
        )

    def sample(self, posed: Sequence[Posed], group_size: int, temperature: float, purpose: str) -> list[list[Sampled]]:
        """The draws depend on the run's seed and on `purpose`, and not on what was drawn before."""
        seed = hashlib.sha256(f"{self.config.train.seed} {purpose}".encode()).digest()
        generator = torch.Generator(self.policy.device).manual_seed(int.from_bytes(seed[:7]))
        limits = self.config.rollout
        sampling = Sampling(group_size, limits.max_new_tokens, limits.min_new_tokens, temperature, generator)
        return self._rollout.generate([each.prompt for each in posed], sampling)

    def score(self, posed: Sequence[Posed], sampled: Sequence[Sequence[Sampled]]) -> list[Group]:
        groups = []
        for each, drawn in zip(posed, sampled, strict=True):
            completions = [Completion(self.policy.text(one.ids), len(one.ids), one.truncated) for one in drawn]
            groups.append(Group(each.sample, each.context, completions, each.prompt.text))
        self.scorer.score(groups, [each.prompt.think_opened for each in posed])
        return groups
