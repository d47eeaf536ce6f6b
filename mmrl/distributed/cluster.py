"""The processes of a run, and the small messages between them. Each method must be called by all of them."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from mmrl.core import console
from mmrl.core.errors import UserError
from mmrl.distributed.environment import STORE_FILE, keep_to_loopback, placement
from mmrl.distributed.watchdog import Watchdog

_Item = TypeVar("_Item")


class SyncedError(UserError):
    """Raised on every rank at the same point."""


@dataclass(frozen=True)
class Cluster:
    """Objects travel pickled, over gloo, between the processes of one job only. Alone, nothing travels."""

    rank: int = 0
    size: int = 1
    group: Any = None

    @property
    def is_main(self) -> bool:
        """Whether this is the process that writes the logs."""
        return self.rank == 0

    def all_gather(self, own: _Item) -> list[_Item]:
        """Every rank's item, on every rank."""
        items = [own] * self.size
        if self.size > 1:
            dist.all_gather_object(items, own, self.group)
        return items

    def merge(self, own: Mapping[int, _Item]) -> dict[int, _Item]:
        """Every rank's entries, in the order of their keys."""
        merged = {key: item for part in self.all_gather(own) for key, item in part.items()}
        return {key: own.get(key, merged[key]) for key in sorted(merged)}

    def gather(self, own: _Item) -> list[_Item]:
        """Every rank's item on the leader, and none elsewhere."""
        items = [own] * self.size if self.is_main else []
        if self.size > 1:
            dist.gather_object(own, items or None, group=self.group, group_dst=0)
        return items

    def broadcast(self, leaders: _Item) -> _Item:
        """The leader's item, on every rank."""
        box = [leaders]
        if self.size > 1:
            dist.broadcast_object_list(box, group=self.group, group_src=0)
        return box[0]

    def send(self, item: _Item | None, source: int, destination: int) -> _Item | None:
        """The source's item on the destination, and None elsewhere."""
        box = [item]
        if self.rank == source:
            dist.send_object_list(box, group=self.group, group_dst=destination)
        if self.rank != destination:
            return None
        dist.recv_object_list(box, group=self.group, group_src=source)
        return box[0]

    @contextmanager
    def sync_errors(self) -> Iterator[None]:
        """Raises one rank's UserError on all of them, so that they can save together. The body sends no messages."""
        try:
            yield
        except UserError as error:
            if self.size == 1:
                raise
            raise SyncedError(next(filter(None, self.all_gather(str(error))))) from error
        if first := next(filter(None, self.all_gather("")), ""):
            raise SyncedError(first)

    def split(self, size: int) -> "Cluster":
        """This rank's team of `size` neighbours."""
        if size == 1:
            return Cluster()
        return Cluster(self.rank % size, size, dist.new_subgroups(size, backend="gloo")[0])


_joined: tuple[Cluster, Watchdog] | None = None


def join(timeout: float) -> Cluster:
    """Meets the other processes, if mmrl, torchrun or Slurm started any."""
    global _joined
    place = placement()
    if place.size == 1:
        return Cluster()
    if _joined is None:
        if torch.cuda.is_available():
            if torch.cuda.device_count() == 1:  # Slurm may show each task only its own GPU
                os.environ["LOCAL_RANK"] = "0"  # which DeepSpeed and vLLM take for the device's number
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        patience = timedelta(seconds=timeout)
        store: dist.Store
        if path := os.environ.get(STORE_FILE):
            store = dist.FileStore(path, -1)
        else:
            store, _, _ = next(dist.rendezvous("env://", timeout=patience))
        # torchrun keeps its store when it starts a failed job again.
        store = dist.PrefixStore(f"mmrl-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
        store.set_timeout(patience)
        watchdog = Watchdog(store.clone(), place)
        sys.excepthook = lambda _kind, error, _trace: watchdog.abort(error)
        console.mute_unless_main(place.rank)
        if not dist.is_initialized():
            dist.init_process_group(_backend(), store=store, rank=place.rank, world_size=place.size, timeout=patience)
        _joined = Cluster(place.rank, place.size, dist.new_group(backend="gloo", timeout=patience)), watchdog
        watchdog.start()
    return _joined[0]


@contextmanager
def failing_together() -> Iterator[None]:
    """Among several processes, an error ends them all, and only the first is shown."""
    try:
        yield
    except (Exception, KeyboardInterrupt) as error:
        if _joined:
            _joined[1].abort(error)
        raise


def require_process_group(loopback: bool = True) -> None:
    """DeepSpeed and vLLM need one even in a single process."""
    if not dist.is_initialized():
        if loopback:
            keep_to_loopback(os.environ)
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
        dist.init_process_group(_backend(), store=dist.HashStore(), rank=0, world_size=1)


def _backend() -> str:
    return "nccl" if torch.cuda.is_available() else "gloo"
