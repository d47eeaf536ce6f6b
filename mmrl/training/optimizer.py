"""AdamW on fp32 master weights."""

import math
from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor, nn

from mmrl.config.schema import TrainConfig


class Optimizer:
    """A bf16 weight cannot hold an update of 1e-6, so gradients are summed and steps are taken on an fp32 copy."""

    def __init__(self, weights: Mapping[str, nn.Parameter], config: TrainConfig) -> None:
        self._weights, self._config = weights, config
        self.masters: dict[str, Tensor] = {}
        for name, weight in weights.items():
            master = self.masters[name] = weight if weight.dtype == torch.float32 else weight.detach().float()
            # Never None: a step without signal is a step with a zero gradient, as it would be with nothing skipped.
            master.grad = torch.zeros_like(master)
            if master is not weight:
                weight.register_post_accumulate_grad_hook(partial(_move_gradient, master))
        self._adam = torch.optim.AdamW(self.masters.values(), weight_decay=config.weight_decay, fused=True)

    def learning_rate(self, step: int) -> float:
        """For a step counted from 1."""
        config, peak = self._config, self._config.learning_rate or 0.0
        if step <= config.warmup_steps:
            return peak * step / config.warmup_steps
        done = min(1.0, (step - 1 - config.warmup_steps) / max(1, config.steps - config.warmup_steps))
        return (
            peak * {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[config.schedule]
        )

    def zero_gradients(self) -> None:
        self._adam.zero_grad(set_to_none=False)

    def step(self, step: int) -> float:
        """Returns the gradient's norm before clipping. If that is not finite, nothing changes."""
        norm = float(nn.utils.clip_grad_norm_(self.masters.values(), self._config.max_grad_norm))
        if math.isfinite(norm):
            self._adam.param_groups[0]["lr"] = self.learning_rate(step)
            self._adam.step()
            self.publish()
        return norm

    @torch.no_grad()
    def publish(self) -> None:
        for name, master in self.masters.items():
            if master is not self._weights[name]:
                self._weights[name].copy_(master)

    def state(self) -> dict[str, Tensor]:
        states = {name: self._adam.state.get(master, {}) for name, master in self.masters.items()}
        return {f"{name}/{key}": value for name, state in states.items() for key, value in state.items()}

    @torch.no_grad()
    def load(self, weights: Mapping[str, Tensor], state: Mapping[str, Tensor]) -> None:
        for name, master in self.masters.items():
            master.copy_(weights[name])
        self.publish()
        for name_and_key, value in state.items():
            name, _, key = name_and_key.rpartition("/")
            self._adam.state[self.masters[name]][key] = value.to(self.masters[name].device, copy=True)


def _move_gradient(master: Tensor, weight: Tensor) -> None:
    assert master.grad is not None and weight.grad is not None
    master.grad += weight.grad
    weight.grad = None
