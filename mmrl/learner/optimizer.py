"""AdamW on fp32 master weights."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from mmrl.config.schema import TrainConfig
from mmrl.distributed.cluster import Cluster

MOMENTS = "exp_avg", "exp_avg_sq"


class Optimizer(ABC):
    """A bf16 weight cannot hold an update of 1e-6, so gradients are summed and steps are taken on an fp32 copy."""

    _config: TrainConfig
    _adam: torch.optim.AdamW

    def restart(self, config: TrainConfig) -> None:
        """Forgets its moments, which another loss's gradients would not fit."""
        self._config = config
        for state in self._adam.state.values():
            for value in state.values():
                value.zero_()

    def learning_rate(self, step: int) -> float:
        """For a step counted from 1."""
        config, peak = self._config, self._config.learning_rate or 0.0
        if step <= config.warmup_steps:
            return peak * step / config.warmup_steps
        done = min(1.0, (step - 1 - config.warmup_steps) / max(1, config.steps - config.warmup_steps))
        return (
            peak * {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[config.schedule]
        )

    def step(self, step: int) -> float:
        """Returns the norm of the ranks' summed gradient, before clipping. If that is not finite, nothing changes."""
        return self.update(self.learning_rate(step))

    @abstractmethod
    def zero_gradients(self) -> None: ...

    @abstractmethod
    def update(self, learning_rate: float) -> float: ...

    @abstractmethod
    def tensors(self) -> Iterator[tuple[str, str, Tensor]]:
        """A checkpoint's whole tensors, each with its part and its name. All ranks must go through them together."""

    @abstractmethod
    def load(self, weights: Mapping[str, Tensor], state: Mapping[str, Tensor], idle_pass: Callable[[], Any]) -> None:
        """The model already has these weights, in its own precision. `idle_pass` gives a gradient of zero."""

    def _make_adam(self, weights: Iterable[Tensor]) -> torch.optim.AdamW:
        return torch.optim.AdamW(weights, weight_decay=self._config.weight_decay, fused=True)


class ReplicatedOptimizer(Optimizer):
    """Every rank holds all of it. Ranks meet only at the step, so each may run any number of micro-batches."""

    def __init__(self, weights: Mapping[str, nn.Parameter], config: TrainConfig, cluster: Cluster) -> None:
        self._weights, self._config, self._cluster = weights, config, cluster
        # Never None: a step without signal is a step with a zero gradient, as it would be with nothing skipped.
        sizes = [weight.numel() for weight in weights.values()]
        self._gradient = next(iter(weights.values())).new_zeros(sum(sizes), dtype=torch.float32)
        self.masters: dict[str, Tensor] = {}
        for (name, weight), gradient in zip(weights.items(), self._gradient.split(sizes), strict=True):
            master = self.masters[name] = weight if weight.dtype == torch.float32 else weight.detach().float()
            master.grad = gradient.view_as(master)
            if master is not weight:
                weight.register_post_accumulate_grad_hook(partial(_move_gradient, master))
        self._adam = self._make_adam(self.masters.values())

    def zero_gradients(self) -> None:
        self._gradient.zero_()

    def update(self, learning_rate: float) -> float:
        if self._cluster.size > 1:
            for part in self._gradient.split(1 << 28):
                dist.all_reduce(part)
        norm = float(nn.utils.clip_grad_norm_(self.masters.values(), self._config.max_grad_norm))
        if math.isfinite(norm):
            self._adam.param_groups[0]["lr"] = learning_rate
            self._adam.step()
            with torch.no_grad():
                for name, master in self.masters.items():
                    if master is not self._weights[name]:
                        self._weights[name].copy_(master)
        return norm

    def tensors(self) -> Iterator[tuple[str, str, Tensor]]:
        for name, master in self.masters.items():
            yield "weights", name, master
            for key, value in self._adam.state.get(master, {}).items():
                yield "optimizer", f"{name}/{key}", value

    @torch.no_grad()
    def load(self, weights: Mapping[str, Tensor], state: Mapping[str, Tensor], idle_pass: Callable[[], Any]) -> None:
        for name, master in self.masters.items():
            master.copy_(weights[name])
            for key in ("step", *MOMENTS) if state else ():
                self._adam.state[master][key] = state[f"{name}/{key}"].to(master.device, copy=True)


def _move_gradient(master: Tensor, weight: Tensor) -> None:
    assert master.grad is not None and weight.grad is not None
    master.grad += weight.grad
    weight.grad = None
