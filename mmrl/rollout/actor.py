"""The actor samples groups from the policy and scores them, for training and for evaluation alike."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from mmrl.config.schema import Config
from mmrl.config.stages import stages_of
from mmrl.core.errors import require
from mmrl.core.group import Completion, Group
from mmrl.core.oom import oom_hint
from mmrl.core.seeds import derive_seed
from mmrl.core.segment import Segment
from mmrl.core.task import Task
from mmrl.core.trajectory import Origin, PreparedPrompt, RolloutGroup, Trajectory
from mmrl.data.routing import Router
from mmrl.distributed.cluster import Cluster
from mmrl.inference.backends import make_sampler, pick_backend
from mmrl.inference.sampling import Sampling
from mmrl.models.family import Family
from mmrl.models.loading import pick_device
from mmrl.models.policy import Policy
from mmrl.rollout.prompts import prompt_limit
from mmrl.scoring.scorer import Scorer


class Actor:
    """Holds the policy, its sampler and the scorer. Each rank has one, and gives it that rank's own prompts."""

    def __init__(self, config: Config, family: Family, router: Router, cluster: Cluster, zero: int | None) -> None:
        """Loads the model. `zero` is the ZeRO stage, or None if nothing will be trained."""
        self.config = config
        self.family = family
        self.cluster = cluster
        self._router = router
        # What can be refused without the weights is refused before they load.
        for stage in stages_of(config):
            prompt_limit(family, stage.config)
        backend = pick_backend(config, family, on_a_gpu=pick_device().type == "cuda")
        if zero:
            require("deepspeed", "distributed: ZeRO")
        if backend == "vllm":
            require("vllm", "rollout.backend=vllm")
        # ZeRO-3 moves only each rank's share to its GPU, and an evaluation with vLLM needs no second copy there.
        stays_on_host = zero == 3 or (zero is None and backend != "builtin")
        self.policy = Policy(family, config, on_device=not stays_on_host)
        self.scorer = Scorer(router.tasks)
        self.sampler = make_sampler(backend, self.policy, config, cluster)

    @property
    def tasks(self) -> Mapping[str, Task]:
        return self._router.tasks

    def for_stage(self, config: Config, router: Router) -> "Actor":
        """Returns an actor with a stage's settings, which shares this one's policy, sampler and scorer."""
        actor = copy.copy(self)
        actor.config = config
        actor._router = router
        return actor

    def generate(
        self, prompts: Sequence[PreparedPrompt], group_size: int, temperature: float, purpose: str
    ) -> list[RolloutGroup]:
        """Samples a group for each prompt. Its tokens depend on the run's seed, `purpose` and the prompt's key."""
        wait = self.start_generating(prompts, group_size, temperature, purpose)
        return wait()

    def start_generating(
        self, prompts: Sequence[PreparedPrompt], group_size: int, temperature: float, purpose: str
    ) -> Callable[[], list[RolloutGroup]]:
        """Starts `generate` with the weights as they are now, and returns a function that waits for the groups."""
        settings = self.config.rollout
        seeds = [derive_seed(self.config.train.seed, purpose, prompt.index.key) for prompt in prompts]
        sampling = Sampling(group_size, settings.max_new_tokens, settings.min_new_tokens, temperature, seeds)
        with oom_hint("the rollout"):
            wait_for_turns = self.sampler.start([prompt.segment for prompt in prompts], sampling)

        def wait() -> list[RolloutGroup]:
            pairs = zip(prompts, wait_for_turns(), strict=True)
            return [self.make_group(prompt, turns, "fresh") for prompt, turns in pairs]

        return wait

    def make_group(self, prompt: PreparedPrompt, turns: Sequence[Segment], origin: Origin) -> RolloutGroup:
        """Returns a group with an unscored trajectory for each of the turns."""
        trajectories = []
        for turn in turns:
            completion = Completion(self.policy.text(turn.ids), len(turn), turn.truncated, given=origin == "given")
            trajectories.append(Trajectory([turn], completion, origin))
        return RolloutGroup(prompt, trajectories)

    def score(self, groups: Sequence[RolloutGroup]) -> None:
        """Runs the tasks' verifiers, which set each completion's reward. A group without a label stays unscored."""
        labelled = [group for group in groups if group.prompt.verifiable]
        think_opened = [group.prompt.segment.think_opened for group in labelled]
        with self.cluster.sync_errors():
            self.scorer.score([group.view() for group in labelled], think_opened)

    def all_gather(self, local: Mapping[int, Group], needs_media: Callable[[Group], bool]) -> dict[int, Group]:
        """Returns all ranks' groups, in the order of their keys. Only those that need it travel with their media."""
        outgoing = {}
        for key, group in local.items():
            sample = group.sample if needs_media(group) else replace(group.sample, images=[], videos=[])
            # A plugin's options may not pickle, so they are validated again on arrival.
            outgoing[key] = replace(group, sample=sample, context=replace(group.context, options=None))
        groups = {}
        for key, group in self.cluster.merge(outgoing).items():
            groups[key] = local[key] if key in local else self._with_options(group)
        return groups

    def _with_options(self, group: Group) -> Group:
        options = self._router.task(group.sample.task).Options.model_validate(group.sample.verifier)
        return replace(group, context=replace(group.context, options=options))
