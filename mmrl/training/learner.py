"""Changes the policy's weights: the gradient pass and the optimiser, plain or sharded."""

from collections.abc import Sequence

import torch

from mmrl.training.actor import Actor
from mmrl.training.checkpoints import Checkpoint
from mmrl.training.gradient import Gradient, GradientPass
from mmrl.training.memory_faults import advising
from mmrl.training.optimizer import Optimizer, ReplicatedOptimizer
from mmrl.training.packing import Rollout


class Learner:
    def __init__(self, actor: Actor, stage: int, checkpoint: Checkpoint | None) -> None:
        self._actor, self._stage = actor, stage
        policy, config, cluster = actor.policy, actor.config, actor.cluster
        self._count = sum(weight.numel() for weight in policy.trainable().values())
        self._pass = GradientPass(policy, config, cluster, actor.sampler.foreign)
        self.is_whole = True  # false after an update that failed half-way
        if checkpoint:
            policy.load(checkpoint.tensors("weights"))
        self.optimizer: Optimizer
        if stage:
            from mmrl.distributed.zero import ZeroOptimizer

            self.optimizer = ZeroOptimizer(policy, config, cluster, stage)
        else:
            self.optimizer = ReplicatedOptimizer(policy.trainable(), config.train, cluster)
        if checkpoint:
            parts = checkpoint.tensors("weights"), checkpoint.tensors("optimizer")
            self.optimizer.load(*parts, idle_pass=lambda: self.accumulate([]))

    def accumulate(self, rollouts: Sequence[Rollout]) -> Gradient:
        with advising("the training pass"):
            return self._pass.run(rollouts, self.optimizer.zero_gradients)

    def update(self, step: int) -> float:
        self.is_whole = False
        with advising("the optimiser's step"):
            norm = self.optimizer.step(step)
        self.is_whole = True
        if self._actor.policy.device.type == "cuda":
            torch.cuda.synchronize()  # or the next step's clock would get this one's work
        self._actor.policy.version += 1
        return norm

    def summary(self) -> str:
        actor, policy = self._actor, self._actor.policy
        parts = [str(policy.dtype).removeprefix("torch.")]
        parts += [f"{policy.kernels.attention} attention", f"{policy.kernels.loss} loss"] * policy.shares_prompts
        parts += [f"{actor.sampler.name} rollout"]
        parts += [f"ZeRO-{self._stage}"] if self._stage else ["plain data parallelism"] * (actor.cluster.size > 1)
        devices = f"{actor.cluster.size} x {policy.device.type}" if actor.cluster.size > 1 else policy.device
        return f"Training {self._count:,} weights of {actor.config.model.name} on {devices} ({', '.join(parts)})."
