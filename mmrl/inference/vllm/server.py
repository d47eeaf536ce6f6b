"""`mmrl serve`: a vLLM engine on each GPU, which all run the jobs that the leader's front takes in."""

import json
import os
import signal
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor

from mmrl.config.schema import Config
from mmrl.core.console import notice
from mmrl.core.errors import UserError
from mmrl.core.hosts import is_loopback
from mmrl.distributed.cluster import join, require_process_group
from mmrl.inference.vllm.channel import Channel, open_store
from mmrl.inference.vllm.client import PROTOCOL, TOKEN, StaleWeights
from mmrl.inference.vllm.engine import VllmEngine
from mmrl.inference.vllm.http_server import HttpServer, Job
from mmrl.inference.vllm.requests import decode_requests
from mmrl.models.loading import load_family, pick_device


class Server:
    def __init__(self, config: Config, host: str, port: int) -> None:
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that uploaded weights are removed
        if not is_loopback(host) and not os.environ.get(TOKEN):
            notice(f"Warning: anyone who reaches {host} can use this server and replace its weights; set {TOKEN}.")
        self._cluster = cluster = join(config.distributed.timeout)
        with cluster.sync_errors():  # first, so that a port in use shows before the engine starts
            self._front = HttpServer(host, port) if cluster.is_main else None
        self._store = open_store(host) if cluster.is_main else None
        require_process_group(loopback=is_loopback(host))
        family = load_family(config.model)
        self._engine = VllmEngine(family, config, cluster, colocated=False)
        self._host, self._version = host, ""
        self._channel: Channel | None = None
        self._status: dict[str, Any] = {
            "protocol": PROTOCOL,
            "name": config.model.name,
            "model": family.outline(),
            "device": pick_device().type,
            "processes": cluster.size,
            "store_port": cluster.broadcast(self._store and self._store.port),
            "channel": None,
        }

    def run(self) -> None:
        front = self._front
        if front:
            front.open(self._status)
            notice(f"Serving {self._status['name']} at {front.url}. A trainer will send the weights.")
        try:
            while True:
                if job := self._cluster.broadcast(front.next_job() if front else None):
                    self._attempt(job)
        finally:
            if front:
                front.close()

    def _attempt(self, job: Job) -> None:
        """A mistake in a job is the trainer's to report. Anything else may have broken the engine, and ends it."""
        outcome: Any
        try:
            outcome = getattr(self, f"_{job.kind}")(job)
        except UserError as error:
            outcome = error
        except Exception as error:
            if self._front:
                self._front.finish(job, UserError("".join(traceback.format_exception_only(error))), last=True)
            raise
        if self._front:
            self._front.finish(job, outcome)

    def _idle(self, job: Job) -> None:
        """Done once all earlier jobs are."""

    def _rollout(self, job: Job) -> list[Any]:
        if job.version != self._version:
            raise StaleWeights("it holds other weights; is a second run using it?")
        requests, rules = decode_requests(job.body)
        numbers = range(self._cluster.rank, len(requests), self._cluster.size)
        groups = self._engine.generate([requests[number] for number in numbers], rules)
        merged = self._cluster.merge(dict(zip(numbers, groups, strict=True)))
        return [[(each.ids, each.logprobs) for each in group] for group in merged.values()]

    def _load(self, job: Job) -> None:
        files = [Path(job.folder, job.version, str(n + 1)) for n in range(json.loads(job.body)["chunks"])]
        if not all(map(Path.exists, files)):
            raise UserError("some of the weights never arrived; was it restarted, or is a second run using it?")
        self._replace_weights(job, (pair for file in files for pair in load_file(file).items()))

    def _receive(self, job: Job) -> None:
        name = json.loads(job.body)["channel"]
        if self._channel is None or self._channel.name != name:
            place = self._status["store_port"], name, 1 + self._cluster.rank, 1 + self._cluster.size
            self._channel, self._status["channel"] = Channel(self._host, *place, pick_device()), name
        self._replace_weights(job, self._channel.receive())

    def _replace_weights(self, job: Job, weights: Iterator[tuple[str, Tensor]]) -> None:
        self._version = ""
        self._engine.load(weights)
        self._cluster.all_gather(None)  # the files must stay until every rank has read them
        self._version = job.version
