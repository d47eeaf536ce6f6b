"""DeepSpeed's ZeRO behind the optimiser's and the policy's own interfaces."""

import copy
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mmrl.config.schema import Config
from mmrl.core.errors import UserError
from mmrl.distributed.cluster import Cluster, require_process_group
from mmrl.learner.optimizer import MOMENTS, Optimizer
from mmrl.learner.zero_settings import deepspeed_settings
from mmrl.models.policy import Policy
from mmrl.models.sharding import Sharding

try:
    os.environ.setdefault("DS_ACCELERATOR", "cuda" if torch.cuda.is_available() else "cpu")
    import deepspeed
    from deepspeed import utils as fragments
except ImportError as missing:
    raise UserError(f"distributed: ZeRO needs DeepSpeed ({missing}); pip install deepspeed") from None

_Result = TypeVar("_Result")


class _Scope(nn.Module):
    """ZeRO acts around a module's forward, so this one's runs whatever it is given."""

    def forward(self, work: Callable[..., _Result], *inputs: Tensor) -> _Result:
        return work(*inputs)


class ZeroSharding(Sharding):
    """A frozen tower stays whole and outside the engine, so that each rank can run it as often as it needs."""

    lockstep = True

    def __init__(self, policy: Policy, config: Config, stage: int, adam: torch.optim.AdamW | None) -> None:
        model, settings = policy.model, deepspeed_settings(config, stage, policy.dtype == torch.bfloat16)
        self._head, root = _Scope(), _Scope()
        for number, weight in enumerate(model.get_output_embeddings().parameters()):
            self._head.register_parameter(f"weight_{number}", weight)
        root.body = model.base_model if config.model.train_vision else policy.family.language_model(model)
        root.head = self._head
        self._shards = list(root.parameters()) if stage == 3 else []
        self._twin, self._stand_ins = _twin(policy, self._shards)
        try:
            if stage == 3:  # one tensor at a time, since the whole model may not fit
                deepspeed.zero.Init(module=root, config_dict_or_path=settings)
            model.to(policy.device)
            self.engine, *_ = deepspeed.initialize(model=root, optimizer=adam, config=settings)
        except (ValueError, AssertionError) as error:
            if not config.distributed.deepspeed:
                raise
            raise UserError(f"DeepSpeed refuses {config.distributed.deepspeed}: {error}") from error

    def forward(self, work: Callable[[], _Result], last: bool) -> _Result:
        self.engine.set_gradient_accumulation_boundary(last)
        result: _Result = self.engine(work)
        return result

    def backward(self, loss: Tensor) -> None:
        self.engine.backward(loss * self.engine.dp_world_size)  # DeepSpeed takes the ranks' mean, and we their sum

    def with_head(self, work: Callable[[Tensor], _Result], hidden: Tensor) -> _Result:
        result: _Result = self._head(work, hidden)
        return result

    def gathered(self, weights: Iterable[Tensor], to_change: bool = False) -> AbstractContextManager[Any]:
        context: AbstractContextManager[Any] = deepspeed.zero.GatheredParameters(weights, 0 if to_change else None)
        return context

    @contextmanager
    def whole(self, policy: Policy) -> Iterator[Policy]:
        with self.gathered(self._shards):
            try:
                for stand_in, weight in zip(self._stand_ins, self._shards, strict=True):
                    stand_in.data = weight.data
                yield self._twin
            finally:
                for stand_in in self._stand_ins:
                    stand_in.data = stand_in.new_empty(0)


def _twin(policy: Policy, shards: list[nn.Parameter]) -> tuple[Policy, list[nn.Parameter]]:
    """A copy without ZeRO-3's hooks, which would make ranks wait for each other at every layer of every token."""
    if not shards:
        return policy, []
    for buffer in policy.model.buffers():
        buffer.data = buffer.to(policy.device)
    stand_ins = [nn.Parameter(each.new_empty(0, device=policy.device), each.requires_grad) for each in shards]
    shared = {id(tensor): tensor for tensor in (*policy.model.parameters(), *policy.model.buffers())}
    twin = copy.copy(policy)
    twin.model = copy.deepcopy(policy.model, shared | dict(zip(map(id, shards), stand_ins, strict=True)))
    return twin, stand_ins


class ZeroOptimizer(Optimizer):
    """Saves and loads whole tensors by name, so that a checkpoint serves any stage and any number of ranks."""

    def __init__(self, policy: Policy, config: Config, cluster: Cluster, stage: int) -> None:
        require_process_group(loopback=not config.rollout.server.reaches_out)
        if not torch.cuda.is_available():  # saves minutes of compiling an all-reduce that gloo has too
            deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        deepspeed.init_distributed(torch.distributed.get_backend(), auto_mpi_discovery=False, verbose=False)
        self._weights, self._config, self._cluster, self._stage = policy.trainable(), config.train, cluster, stage
        self._adam = self._make_adam(self._weights.values())
        if policy.original and stage == 3:
            policy.original.sharding = ZeroSharding(policy.original, config, stage, None)
        policy.sharding = sharding = ZeroSharding(policy, config, stage, self._adam)
        self._engine = sharding.engine

    def zero_gradients(self) -> None:
        """DeepSpeed does, after each step."""

    def update(self, learning_rate: float) -> float:
        self._adam.param_groups[0]["lr"] = learning_rate
        self._engine.step()
        return float(self._engine.get_global_grad_norm()) if self._engine.was_step_applied() else math.nan

    def tensors(self) -> Iterator[tuple[str, str, Tensor]]:
        started = next((state for state in self._adam.state.values() if state), None)
        for name, weight in self._weights.items():
            yield "weights", name, fragments.safe_get_full_fp32_param(weight)
            if started:
                yield "optimizer", f"{name}/step", started["step"].clone()
                for key in MOMENTS:
                    yield "optimizer", f"{name}/{key}", fragments.safe_get_full_optimizer_state(weight, key)

    def load(self, weights: Mapping[str, Tensor], state: Mapping[str, Tensor], idle_pass: Callable[[], Any]) -> None:
        if state:  # DeepSpeed lays out the moments in its first step
            idle_pass()
            self.update(0.0)
        for name, weight in self._weights.items():
            if self._stage < 3:
                fragments.safe_set_full_fp32_param(weight, weights[name])
            else:
                fragments.safe_set_local_fp32_param(weight, self._own_part(weights[name]))
            for key in MOMENTS if state else ():
                if self._stage < 3:
                    fragments.safe_set_full_optimizer_state(weight, state[f"{name}/{key}"], key)
                else:
                    fragments.safe_set_local_optimizer_state(weight, self._own_part(state[f"{name}/{key}"]), key)
        for own in self._adam.state.values() if state else ():
            own["step"].copy_(state[f"{next(iter(self._weights))}/step"])

    def _own_part(self, whole: Tensor) -> Tensor:
        """DeepSpeed's own setter fails on a tensor that the ranks do not divide evenly."""
        padded = F.pad(whole.flatten(), (0, -whole.numel() % self._cluster.size))
        return padded.view(self._cluster.size, -1)[self._cluster.rank]
