"""Rollouts from `mmrl serve` on other GPUs. Only the leading rank talks to it."""

import json
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice

from safetensors.torch import save
from torch import Tensor

from mmrl.config.schema import Config
from mmrl.core.errors import UserError
from mmrl.distributed.cluster import Cluster
from mmrl.inference.sampling import Groups, Sampler, Sampling, finish
from mmrl.inference.vllm.channel import Channel
from mmrl.inference.vllm.client import PROTOCOL, Client, StaleWeights
from mmrl.inference.vllm.requests import Rules, encode_requests, make_requests
from mmrl.models.adapters import plain_weights
from mmrl.models.family import EncodedPrompt
from mmrl.models.policy import Policy

_CHUNK_BYTES = 256 << 20


class RemoteSampler(Sampler):
    name = "vLLM server"
    foreign = True

    def __init__(self, policy: Policy, config: Config, cluster: Cluster) -> None:
        self._policy, self._config, self._cluster = policy, config.rollout.server, cluster
        self._client = Client(self._config)
        self._channel: Channel | None = None
        self._sent: int | None = None  # the policy's version
        self._version = ""  # the server's name for it
        with cluster.sync_errors():
            if cluster.is_main:
                self._check_server(config)

    def generate(self, prompts: Sequence[EncodedPrompt], sampling: Sampling) -> Groups:
        return self.start(prompts, sampling)()

    def start(self, prompts: Sequence[EncodedPrompt], sampling: Sampling) -> Callable[[], Groups]:
        cluster = self._cluster
        with cluster.sync_errors():
            own, rules = make_requests(self._policy, prompts, sampling), Rules.of(self._policy, sampling)
        shares = cluster.gather(own)
        body, counts = encode_requests([each for share in shares for each in share], rules), list(map(len, shares))
        job = self._submit(body)

        def wait() -> Groups:
            result = self._wait(job, body)
            groups = iter([finish(*each, rules.end_ids) for each in group] for group in result)
            return cluster.broadcast([list(islice(groups, count)) for count in counts])[cluster.rank]

        return wait

    def _submit(self, body: bytes) -> str:
        if self._sent != self._policy.version:
            self._send_weights()
        with self._cluster.sync_errors():
            job = self._client.submit("rollout", self._version, body) if self._cluster.is_main else ""
        return job

    def _wait(self, job: str, body: bytes) -> list[list[tuple[list[int], list[float]]]]:
        """A server that was restarted has lost the job and the weights, and is sent both again."""
        retries = self._config.retries
        while True:
            result = None
            with self._cluster.sync_errors():
                try:
                    result = self._client.wait(job) if self._cluster.is_main else []
                except StaleWeights:
                    if not retries:
                        raise
            if self._cluster.broadcast(result is not None):
                return result or []
            retries, self._sent = retries - 1, None
            job = self._submit(body)

    def _send_weights(self) -> None:
        policy, self._version = self._policy, uuid.uuid4().hex
        weights = plain_weights(policy.model, policy.sharding)
        failure = None
        try:
            if self._cluster.is_main:
                (self._upload if self._config.weights == "http" else self._broadcast)(weights)
        except UserError as error:
            failure = error
        if policy.sharding.lockstep:
            deque(weights, maxlen=0)  # every rank must take part in gathering each tensor
        with self._cluster.sync_errors():
            if failure:
                raise failure
        self._sent = policy.version

    def _upload(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        count = 0
        for count, chunk in enumerate(_chunks(weights), start=1):
            self._client.call("PUT", f"/weights/{self._version}/{count}", save(chunk))
        self._client.wait(self._client.submit("load", self._version, json.dumps({"chunks": count}).encode()))

    def _broadcast(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        self._client.wait(self._client.submit("idle", self._version))  # a broadcast cannot queue behind a rollout
        status = self._client.call("GET", "/status")
        if status["device"] != self._policy.device.type:
            raise UserError("rollout.server.weights: `broadcast` needs GPUs on both sides or on neither; use `http`")
        known = self._channel if self._channel and self._channel.name == status["channel"] else None
        name = known.name if known else self._version
        job = self._client.submit("receive", self._version, json.dumps({"channel": name}).encode())
        try:
            place = self._client.host, status["store_port"], name, 0, 1 + status["processes"]
            self._channel = known or Channel(*place, self._policy.device)
            self._channel.send(weights)
        except RuntimeError as error:
            self._channel = None  # a failed NCCL group is aborted for good
            raise UserError(
                f"rollout.server: the broadcast of weights failed ({error}); try `weights: http`"
            ) from error
        self._client.wait(job)

    def _check_server(self, config: Config) -> None:
        status, family = self._client.call("GET", "/status"), self._policy.family
        if status.get("protocol") != PROTOCOL:
            raise UserError(f"rollout.server: {self._config.url} is not `mmrl serve` of this version; start that there")
        ours = family.outline()
        if differing := [key for key in ours if status["model"].get(key) != ours[key]]:
            raise UserError(
                f"rollout.server: {self._config.url} serves {status['name']}, which differs from {config.model.name} "
                f"in {differing[0]}; start `mmrl serve` with this run's config"
            )


def _chunks(weights: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    chunk: dict[str, Tensor] = {}
    for name, tensor in weights:
        chunk[name] = tensor.cpu().contiguous()
        if sum(each.nbytes for each in chunk.values()) >= _CHUNK_BYTES:
            yield chunk
            chunk = {}
    if chunk:
        yield chunk
