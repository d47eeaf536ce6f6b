"""Samples and scores groups, for training and for evaluation alike."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import replace

from mmrl.algorithms.methods.voting import score_by_vote
from mmrl.config.schema import Config
from mmrl.config.stages import stages_of
from mmrl.core.errors import require
from mmrl.core.group import Completion, Group
from mmrl.core.oom import oom_hint
from mmrl.core.seeds import derive_seed
from mmrl.data.routing import Router
from mmrl.distributed.cluster import Cluster
from mmrl.inference.backends import make_sampler, pick_backend
from mmrl.inference.sampling import Groups, Sampling
from mmrl.models.family import Family
from mmrl.models.loading import pick_device
from mmrl.models.policy import Policy
from mmrl.rollout.prompts import Posed, prompt_limit
from mmrl.scoring.scorer import Scorer


class Actor:
    """Each rank works on its own prompts, which are keyed by their place among all ranks'."""

    def __init__(self, config: Config, family: Family, router: Router, cluster: Cluster, zero: int | None) -> None:
        """`zero` is ZeRO's stage, or None if nothing will be trained."""
        self.config, self.family, self.tasks, self.cluster, self._router = config, family, router.tasks, cluster, router
        for each in stages_of(config):
            prompt_limit(family, each.config)
        backend = pick_backend(config, family, pick_device().type == "cuda")
        if zero:
            require("deepspeed", "distributed: ZeRO")
        if backend == "vllm":
            require("vllm", "rollout.backend=vllm")
        # ZeRO-3 moves only each rank's share to its GPU, and vLLM alone needs no second copy there.
        self.policy = Policy(family, config, on_device=zero != 3 and (zero is not None or backend == "builtin"))
        self.scorer = Scorer(router.tasks)
        self.sampler = make_sampler(backend, self.policy, config, cluster)

    def with_settings(self, config: Config, router: Router) -> "Actor":
        """The same policy and sampler, for a stage."""
        actor = copy.copy(self)
        actor.config, actor._router = config, router
        return actor

    def start(
        self, posed: Mapping[int, Posed], group_size: int, temperature: float, purpose: str
    ) -> Callable[[], Groups]:
        """A prompt's draws depend on the run's seed, on `purpose` and on its key, and on nothing else."""
        limits, seeds = self.config.rollout, [derive_seed(self.config.train.seed, purpose, key) for key in posed]
        sampling = Sampling(group_size, limits.max_new_tokens, limits.min_new_tokens, temperature, seeds)
        with oom_hint("the rollout"):
            return self.sampler.start([each.prompt for each in posed.values()], sampling)

    def score(self, posed: Mapping[int, Posed], sampled: Groups) -> dict[int, Group]:
        groups = {}
        for (key, each), drawn in zip(posed.items(), sampled, strict=True):
            completions = [
                Completion(self.policy.text(one.ids), len(one.ids), one.truncated, given=one.origin == "given")
                for one in drawn
            ]
            groups[key] = Group(each.sample, each.context, completions, each.prompt.text)
        opened = {key: each.prompt.think_opened for key, each in posed.items()}
        labelled = [key for key, each in posed.items() if each.verifiable]
        with self.cluster.sync_errors():
            self.scorer.score([groups[key] for key in labelled], [opened[key] for key in labelled])
            for key in (key for key, each in posed.items() if not each.verifiable):
                score_by_vote(groups[key], self.tasks[groups[key].sample.task], opened[key], self.scorer)
        return groups

    def pooled(self, own: Mapping[int, Group], with_media: Callable[[Group], bool]) -> dict[int, Group]:
        """All ranks' groups. Options are made again on arrival, since a plugin's class may not pickle."""

        def packed(group: Group) -> Group:
            sample = group.sample if with_media(group) else replace(group.sample, images=[], videos=[])
            return replace(group, sample=sample, context=replace(group.context, options=None))

        def unpacked(group: Group) -> Group:
            options = self._router.task(group.sample.task).Options.model_validate(group.sample.verifier)
            return replace(group, context=replace(group.context, options=options))

        merged = self.cluster.merge({key: packed(group) for key, group in own.items()})
        return {key: own[key] if key in own else unpacked(group) for key, group in merged.items()}
