"""Runs AdamW on fp32 master weights."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from mmrl.config.schema import TrainConfig
from mmrl.distributed.cluster import Cluster

MOMENTS = ("exp_avg", "exp_avg_sq")
_ALL_REDUCE_ELEMENTS = 1 << 28  # 1 GiB of fp32 in each call


class Optimizer(ABC):
    """AdamW with its learning-rate schedule, gradient clipping and checkpoint tensors.

    A bf16 weight cannot hold an update of 1e-6, so gradients are summed and steps are taken on an fp32 master copy.
    """

    _config: TrainConfig
    _adam: torch.optim.Optimizer

    def use_schedule(self, config: TrainConfig) -> None:
        """Takes another learning rate and schedule, and keeps AdamW's state."""
        self._config = config

    def restart(self, config: TrainConfig) -> None:
        """Takes a new stage's settings and zeroes AdamW's state, which would not fit another loss's gradients."""
        self._config = config
        self._forget_moments()

    def _forget_moments(self) -> None:
        for state in self._adam.state.values():
            for value in state.values():
                value.zero_()

    def learning_rate(self, step: int, of_vision: bool = False) -> float:
        """Returns the learning rate of a step, counted from 1: a linear warm-up, and then `train.schedule`."""
        config = self._config
        peak = config.learning_rate or 0.0
        if of_vision and config.vision_learning_rate is not None:
            peak = config.vision_learning_rate
        if step <= config.warmup_steps:
            return peak * step / config.warmup_steps
        decay_steps = max(1, config.steps - config.warmup_steps)
        progress = min(1.0, (step - 1 - config.warmup_steps) / decay_steps)
        factors = {
            "constant": 1.0,
            "linear": 1 - progress,
            "cosine": (1 + math.cos(math.pi * progress)) / 2,
        }
        return peak * factors[config.schedule]

    def step(self, step: int) -> float:
        """Runs `update` at this step's learning rate, and returns the gradient's norm."""
        return self.update(self.learning_rate(step), self.learning_rate(step, of_vision=True))

    @abstractmethod
    def zero_gradients(self) -> None:
        """Clears the accumulated gradient."""

    @abstractmethod
    def update(self, learning_rate: float, vision_learning_rate: float | None = None) -> float:
        """Applies the sum of the ranks' gradients, and returns its norm before clipping.

        If the norm is not finite, nothing changes.
        """

    @abstractmethod
    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """Yields each whole fp32 master weight with its name. All ranks must iterate together."""

    @abstractmethod
    def tensors(self) -> Iterator[tuple[str, str, Tensor]]:
        """Yields `(part, name, tensor)` for a checkpoint, where `part` is "weights" or "optimizer".

        The tensors are whole, not sharded, so all ranks must iterate together.
        """

    @abstractmethod
    def load(self, weights: Mapping[str, Tensor], state: Mapping[str, Tensor], idle_pass: Callable[[], Any]) -> None:
        """Restores the master weights, and AdamW's state unless `state` is empty.

        The model must already hold `weights`, in its own precision. `idle_pass` runs a forward and a backward pass
        whose gradient is zero.
        """

    def _make_adam(self, weights: Mapping[str, Tensor], vision: Collection[str]) -> torch.optim.Optimizer:
        """`vision` names the weights that follow `train.vision_learning_rate`."""
        groups = []
        for is_vision in False, True:
            members = [weight for name, weight in weights.items() if (name in vision) == is_vision]
            if members:
                groups.append({"params": members, "is_vision": is_vision})
        return self._adam_for(groups)

    def _adam_for(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        return torch.optim.AdamW(groups, weight_decay=self._config.weight_decay, fused=True)

    def _set_learning_rates(self, learning_rate: float, vision_learning_rate: float | None) -> None:
        for group in self._adam.param_groups:
            has_its_own = group["is_vision"] and vision_learning_rate is not None
            group["lr"] = vision_learning_rate if has_its_own else learning_rate


class ReplicatedOptimizer(Optimizer):
    """Plain data parallelism: every rank holds all master weights and moments.

    The ranks communicate only in `update`, so each may run any number of micro-batches.
    """

    def __init__(
        self, weights: Mapping[str, nn.Parameter], config: TrainConfig, cluster: Cluster, vision: Collection[str] = ()
    ) -> None:
        self._weights = weights
        self._config = config
        self._cluster = cluster
        # Each master's gradient is a view of one flat buffer, and is never None. So AdamW also steps when every group
        # was skipped for having no advantage, just as it would if their zero gradient had been computed.
        sizes = [weight.numel() for weight in weights.values()]
        device = next(iter(weights.values())).device
        self._gradient = torch.zeros(sum(sizes), dtype=torch.float32, device=device)
        self.masters: dict[str, Tensor] = {}
        for (name, weight), gradient in zip(weights.items(), self._gradient.split(sizes), strict=True):
            master: Tensor = weight
            if weight.dtype != torch.float32:
                master = weight.detach().float()
                weight.register_post_accumulate_grad_hook(partial(_move_gradient, master))
            master.grad = gradient.view_as(master)
            self.masters[name] = master
        self._adam = self._make_adam(self.masters, vision)

    def zero_gradients(self) -> None:
        self._gradient.zero_()

    def update(self, learning_rate: float, vision_learning_rate: float | None = None) -> float:
        if self._cluster.size > 1:
            for chunk in self._gradient.split(_ALL_REDUCE_ELEMENTS):
                dist.all_reduce(chunk)
        norm = float(nn.utils.clip_grad_norm_(self.masters.values(), self._config.max_grad_norm))
        if math.isfinite(norm):
            self._set_learning_rates(learning_rate, vision_learning_rate)
            self._adam.step()
            self._copy_masters_to_model()
        return norm

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        yield from self.masters.items()

    def tensors(self) -> Iterator[tuple[str, str, Tensor]]:
        for name, master in self.masters.items():
            yield "weights", name, master
            for key, value in self._state_of(master).items():
                yield "optimizer", f"{name}/{key}", value

    @torch.no_grad()
    def load(self, weights: Mapping[str, Tensor], state: Mapping[str, Tensor], idle_pass: Callable[[], Any]) -> None:
        for name, master in self.masters.items():
            master.copy_(weights[name])
            if state:
                self._load_state(name, state)

    def _state_of(self, master: Tensor) -> Mapping[str, Tensor]:
        """Returns what a checkpoint needs of a weight's state."""
        state: Mapping[str, Tensor] = self._adam.state.get(master, {})
        return state

    def _load_state(self, name: str, saved: Mapping[str, Tensor]) -> None:
        master = self.masters[name]
        for key in ("step", *MOMENTS):
            self._adam.state[master][key] = saved[f"{name}/{key}"].to(master.device, copy=True)

    @torch.no_grad()
    def _copy_masters_to_model(self) -> None:
        for name, master in self.masters.items():
            weight = self._weights[name]
            if master is not weight:  # an fp32 weight is its own master
                weight.copy_(master)


def _move_gradient(master: Tensor, weight: Tensor) -> None:
    """Adds a weight's new gradient to its master's fp32 sum, and frees it."""
    assert master.grad is not None and weight.grad is not None
    master.grad += weight.grad
    weight.grad = None
