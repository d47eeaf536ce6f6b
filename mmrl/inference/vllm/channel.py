"""Weights from a trainer to a server's ranks by broadcast: over NCCL between GPUs, and gloo between CPUs."""

import json
import os
import socket
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mmrl.core.hosts import is_loopback
from mmrl.distributed.environment import is_launched, keep_to_loopback

_PATIENCE = timedelta(seconds=45)
_HEADER_BYTES = 1024
_BLOCKING_WAIT = "TORCH_NCCL_BLOCKING_WAIT"


def open_store(host: str) -> dist.TCPStore:
    """Where the two sides meet. Left to itself, a store would listen on every interface."""
    listener = socket.create_server((host, 0))
    port = listener.getsockname()[1]
    return dist.TCPStore(
        host, port, is_master=True, timeout=_PATIENCE, wait_for_workers=False, master_listen_fd=listener.detach()
    )


@contextmanager
def _blocking_nccl() -> Iterator[None]:
    """Makes a new NCCL group's `wait` block and raise, as gloo's does. The job's other groups stay as they are.

    By default it returns at once, and a watchdog ends the process if the other side dies, so nothing could be saved.
    """
    before = os.environ.get(_BLOCKING_WAIT)
    os.environ[_BLOCKING_WAIT] = "1"
    try:
        yield
    finally:
        if before is None:
            del os.environ[_BLOCKING_WAIT]
        else:
            os.environ[_BLOCKING_WAIT] = before


class Channel:
    """A process group apart from either job's own. The trainer is its rank 0."""

    def __init__(self, host: str, port: int, name: str, rank: int, size: int, device: torch.device) -> None:
        if is_loopback(host) and not is_launched():  # a launched job may have ranks on other machines
            keep_to_loopback(os.environ)
        store = dist.PrefixStore(name, dist.TCPStore(host, port, timeout=_PATIENCE))
        kind: Any = dist.ProcessGroupNCCL if device.type == "cuda" else dist.ProcessGroupGloo
        self.name = name
        self._device = device
        with _blocking_nccl():
            self._group = kind(store, rank, size, _PATIENCE)

    def send(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        for name, tensor in weights:
            self._send_header([name, list(tensor.shape), str(tensor.dtype).removeprefix("torch.")])
            self._broadcast(tensor.to(self._device).contiguous())
        self._send_header(None)

    def receive(self) -> Iterator[tuple[str, Tensor]]:
        header = torch.empty(_HEADER_BYTES, dtype=torch.uint8, device=self._device)
        while described := json.loads(self._broadcast(header).cpu().numpy().tobytes()):
            name, shape, dtype = described
            yield name, self._broadcast(torch.empty(shape, dtype=getattr(torch, dtype), device=self._device))

    def _send_header(self, header: Any) -> None:
        text = bytearray(json.dumps(header).encode().ljust(_HEADER_BYTES))
        self._broadcast(torch.frombuffer(text, dtype=torch.uint8).to(self._device))

    def _broadcast(self, tensor: Tensor) -> Tensor:
        self._group.broadcast(tensor, 0).wait()
        return tensor
