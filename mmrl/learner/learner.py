"""Changes the policy's weights: the gradient pass and the optimiser, plain or sharded."""

import math
from collections.abc import Sequence

import torch

from mmrl.core.group import Group
from mmrl.core.oom import oom_hint
from mmrl.learner.gradient import Gradient, GradientPass
from mmrl.learner.optimizer import Optimizer, ReplicatedOptimizer
from mmrl.learner.packing import Rollout
from mmrl.learner.throughput import Throughput
from mmrl.rollout.actor import Actor
from mmrl.run.checkpoints import Checkpoint
from mmrl.scoring.metrics import Stopwatch


class Learner:
    def __init__(self, actor: Actor, zero: int, checkpoint: Checkpoint | None) -> None:
        self._actor, self._zero = actor, zero
        policy, config, cluster = actor.policy, actor.config, actor.cluster
        self._count = sum(weight.numel() for weight in policy.trainable().values())
        self._pass = GradientPass(policy, config, cluster, actor.sampler.foreign)
        self._throughput = Throughput(policy, config, cluster.size)
        self.is_whole = True  # false after an update that failed half-way
        weights = checkpoint.tensors("weights") if checkpoint else {}
        if checkpoint:
            policy.load(weights)
        self.optimizer: Optimizer
        if zero:
            from mmrl.learner.zero import ZeroOptimizer

            self.optimizer = ZeroOptimizer(policy, config, cluster, zero)
        else:
            self.optimizer = ReplicatedOptimizer(policy.trainable(), config.train, cluster)
        if checkpoint:
            self.optimizer.load(weights, checkpoint.tensors("optimizer"), idle_pass=lambda: self.accumulate([]))

    def restart(self, actor: Actor) -> None:
        """For the next stage, which the actor has the settings of."""
        self._actor, self._pass = actor, GradientPass(actor.policy, actor.config, actor.cluster, actor.sampler.foreign)
        self._throughput = Throughput(actor.policy, actor.config, actor.cluster.size)
        self.optimizer.restart(actor.config.train)

    def accumulate(self, rollouts: Sequence[Rollout]) -> Gradient:
        with oom_hint("the training pass"):
            return self._pass.run(rollouts, self.optimizer.zero_gradients)

    def update(self, step: int, gradient: Gradient, clock: Stopwatch) -> dict[str, float]:
        """Applies the gradient, and then the rollout's further ones. `step` counts from 1 within the stage."""
        self.is_whole, metrics = False, gradient.metrics
        norms = [self._apply(step, clock)]
        for _ in range(self._actor.config.algorithm.updates_per_rollout - 1):
            with clock("train"), oom_hint("the training pass"):
                later = self._pass.repeat(gradient.lesson, self.optimizer.zero_gradients).metrics
            metrics = metrics | {name: value for name, value in later.items() if name == "clipped"}
            norms.append(self._apply(step, clock))
        self.is_whole = True
        self._actor.policy.version += 1
        skipped = float(not all(map(math.isfinite, norms)))
        rate = self.optimizer.learning_rate(step)
        return metrics | {"grad_norm": norms[0], "learning_rate": rate, "skipped_update": skipped}

    def speed_metrics(self, groups: Sequence[Group], gradient: Gradient, clock: Stopwatch) -> dict[str, float]:
        pieces = [piece for batch in gradient.lesson.batches for piece in batch if not piece.is_filler]
        packed = [(piece.prompt, [len(distinct.sampled.ids) for distinct in piece.completions]) for piece in pieces]
        flops = sum(self._actor.cluster.all_gather(self._throughput.training_flops(packed)))
        return self._throughput.metrics(groups, gradient.metrics["tokens/computed"], flops, clock.metrics())

    def _apply(self, step: int, clock: Stopwatch) -> float:
        with clock("update"), oom_hint("the optimiser's step"):
            norm = self.optimizer.step(step)
            if self._actor.policy.device.type == "cuda":
                torch.cuda.synchronize()  # or the next phase's clock would get this one's work
        return norm

    def summary(self) -> str:
        actor, policy = self._actor, self._actor.policy
        parts = [str(policy.dtype).removeprefix("torch.")]
        if policy.shares_prompts:
            kernels = policy.kernels
            parts += [f"{kernels.attention} attention", f"{kernels.layers} layers", f"{kernels.loss} loss"]
        parts += [f"{actor.sampler.name} rollout"]
        parts += [f"ZeRO-{self._zero}"] if self._zero else ["plain data parallelism"] * (actor.cluster.size > 1)
        devices = f"{actor.cluster.size} x {policy.device.type}" if actor.cluster.size > 1 else policy.device
        return f"Training {self._count:,} weights of {actor.config.model.name} on {devices} ({', '.join(parts)})."
