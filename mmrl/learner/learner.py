"""The learner does the last part of a step: it packs the groups, computes the gradient and updates the weights."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from mmrl.algorithms.method import RolloutBatch
from mmrl.core.oom import oom_hint
from mmrl.core.stopwatch import Stopwatch
from mmrl.core.trajectory import RolloutGroup
from mmrl.learner.gradient import GradientPass
from mmrl.learner.optimizer import Optimizer, ReplicatedOptimizer
from mmrl.learner.throughput import Throughput
from mmrl.learner.train_batch import TrainBatch
from mmrl.rollout.actor import Actor

SavedTensors = Mapping[str, Tensor]


class Learner:
    """Trains the actor's policy in place. All ranks make every call together."""

    def __init__(self, actor: Actor, zero: int, saved: tuple[SavedTensors, SavedTensors] | None = None) -> None:
        """`zero` is the ZeRO stage, and `saved` holds a checkpoint's weights and its optimiser state."""
        policy = actor.policy
        self._zero = zero
        self._weight_count = sum(weight.numel() for weight in policy.trainable().values())
        self._use_settings_of(actor)
        if saved:
            policy.load(saved[0])  # before ZeRO shards the weights
        self.optimizer: Optimizer
        if zero:
            from mmrl.learner.zero import ZeroOptimizer

            self.optimizer = ZeroOptimizer(policy, actor.config, actor.cluster, zero)
        else:
            self.optimizer = ReplicatedOptimizer(policy.trainable(), actor.config.train, actor.cluster)
        if saved:
            self.optimizer.load(*saved, idle_pass=self._idle_pass)

    def begin_stage(self, actor: Actor) -> None:
        """Takes the next stage's settings from its actor, and resets the optimiser."""
        self._use_settings_of(actor)
        self.optimizer.restart(actor.config.train)

    def pack(self, groups: Sequence[RolloutGroup], clock: Stopwatch) -> TrainBatch:
        """Lays the groups out as micro-batches of `[prompt | c1 | ... | cG]`."""
        with clock("train"), oom_hint("the training pass"):
            return self._pass.pack(groups)

    def forward_backward(self, train_batch: TrainBatch, clock: Stopwatch) -> dict[str, float]:
        """Computes the gradient of `algorithms.losses.PolicyLoss`, and returns its metrics. No weight changes."""
        with clock("train"), oom_hint("the training pass"):
            return self._pass.run(train_batch, self.optimizer.zero_gradients).metrics

    def update(self, train_batch: TrainBatch, step: int, clock: Stopwatch) -> dict[str, float]:
        """Applies the gradient, and then makes the rest of `algorithm.updates_per_rollout` on the same batch.

        `step` counts from 1 within the stage.
        """
        metrics = {}
        norms = [self._optimizer_step(step, clock)]
        for _ in range(self._actor.config.algorithm.updates_per_rollout - 1):
            later = self.forward_backward(train_batch, clock)
            if "clipped" in later:
                metrics["clipped"] = later["clipped"]
            norms.append(self._optimizer_step(step, clock))
        self._actor.policy.version += 1
        metrics["grad_norm"] = norms[0]
        metrics["learning_rate"] = self.optimizer.learning_rate(step)
        metrics["skipped_update"] = float(not all(map(math.isfinite, norms)))
        return metrics

    def speed_metrics(self, batch: RolloutBatch, train_batch: TrainBatch, tokens: float) -> dict[str, float]:
        """Returns the tokens a second and the MFU of a finished step, in which one pass computed `tokens`."""
        shapes = []
        for micro_batch in train_batch.micro_batches:
            for group in micro_batch:
                if not group.is_filler:
                    shapes.append((group.prompt, [len(trajectory.ids) for trajectory in group.trajectories]))
        flops = sum(self._actor.cluster.all_gather(self._throughput.training_flops(shapes)))
        groups = list(batch.groups.values())
        return self._throughput.metrics(groups, tokens, flops, batch.clock.metrics())

    def summary(self) -> str:
        """Returns a sentence that says what is trained, on which devices and with which kernels."""
        actor = self._actor
        policy = actor.policy
        ranks = actor.cluster.size
        parts = [str(policy.dtype).removeprefix("torch.")]
        if policy.shares_prompts:
            kernels = policy.kernels
            parts += [f"{kernels.attention} attention", f"{kernels.layers} layers", f"{kernels.loss} loss"]
        parts.append(f"{actor.sampler.name} rollout")
        if self._zero:
            parts.append(f"ZeRO-{self._zero}")
        elif ranks > 1:
            parts.append("plain data parallelism")
        devices = f"{ranks} x {policy.device.type}" if ranks > 1 else policy.device
        model_name = actor.config.model.name
        return f"Training {self._weight_count:,} weights of {model_name} on {devices} ({', '.join(parts)})."

    def _use_settings_of(self, actor: Actor) -> None:
        self._actor = actor
        self._pass = GradientPass(actor.policy, actor.config, actor.cluster, actor.sampler.is_external)
        self._throughput = Throughput(actor.policy, actor.config, actor.cluster.size)

    def _idle_pass(self) -> None:
        """Runs a pass whose gradient is zero."""
        clock = Stopwatch()
        self.forward_backward(self.pack([], clock), clock)

    def _optimizer_step(self, step: int, clock: Stopwatch) -> float:
        """Returns the gradient's norm."""
        with clock("update"), oom_hint("the optimiser's step"):
            norm = self.optimizer.step(step)
            if self._actor.policy.device.type == "cuda":
                torch.cuda.synchronize()  # or the next phase's clock would get this one's work
        return norm
