"""What a launcher tells each process through its environment."""

import os
import sys
from collections.abc import MutableMapping
from dataclasses import dataclass

from mmrl.core.errors import UserError

STORE_FILE = "MMRL_STORE_FILE"  # where the processes that mmrl starts meet, so that no port is opened for it
LAUNCHER = "MMRL_LAUNCHER_PID"
_SLURM = {"RANK": "SLURM_PROCID", "LOCAL_RANK": "SLURM_LOCALID", "WORLD_SIZE": "SLURM_STEP_NUM_TASKS"}


@dataclass(frozen=True)
class Placement:
    rank: int
    local_rank: int
    size: int


def is_launched() -> bool:
    return {"RANK", "WORLD_SIZE"} <= os.environ.keys() or int(os.environ.get(_SLURM["WORLD_SIZE"], 1)) > 1


def placement() -> Placement:
    if not is_launched():
        return Placement(0, 0, 1)
    if not {"RANK", "WORLD_SIZE"} <= os.environ.keys():
        if not {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
            raise UserError(
                "srun started several tasks, which need to find each other: export MASTER_ADDR (the first node's "
                "name) and MASTER_PORT (a free port, such as 29500)"
            )
        os.environ.update({ours: os.environ[slurms] for ours, slurms in _SLURM.items()})
    os.environ.setdefault("LOCAL_RANK", "0")
    return Placement(*(int(os.environ[name]) for name in _SLURM))


def keep_to_loopback(environment: MutableMapping[str, str]) -> None:
    """Unless the user has named interfaces."""
    for library in "GLOO", "NCCL":
        environment.setdefault(f"{library}_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    environment.setdefault("VLLM_HOST_IP", "127.0.0.1")
