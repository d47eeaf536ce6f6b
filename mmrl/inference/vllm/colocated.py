"""Rollouts from a vLLM engine that takes turns with the trainer on its GPUs."""

from collections.abc import Sequence

from mmrl.config.schema import Config
from mmrl.distributed.cluster import Cluster
from mmrl.inference.sampling import Groups, Sampler, Sampling
from mmrl.inference.vllm.engine import VllmEngine
from mmrl.inference.vllm.requests import Rules, banned_ids, make_requests
from mmrl.models.adapters import plain_weights
from mmrl.models.family import EncodedPrompt
from mmrl.models.policy import Policy


class ColocatedSampler(Sampler):
    name = "vLLM"
    foreign = True

    def __init__(self, policy: Policy, config: Config, cluster: Cluster) -> None:
        banned_ids(policy)
        self._policy, self._cluster = policy, cluster
        self._engine = VllmEngine(policy.family, config, cluster, colocated=True)
        self._version: int | None = None
        self.rest()

    def generate(self, prompts: Sequence[EncodedPrompt], sampling: Sampling) -> Groups:
        policy = self._policy
        with self._cluster.sync_errors():
            requests = make_requests(policy, prompts, sampling)
        if self._version != policy.version or not self._engine.has_weights:
            self._engine.load(plain_weights(policy.model, policy.sharding))
            self._version = policy.version
        return self._engine.generate(requests, Rules.of(policy, sampling))

    def rest(self) -> None:
        self._engine.sleep()
