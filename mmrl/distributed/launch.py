"""Runs the current command once for each GPU of this machine."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from mmrl.core.console import notice
from mmrl.core.errors import UserError
from mmrl.distributed.environment import LAUNCHER, STORE_FILE, is_launched, keep_to_loopback

_SECONDS_TO_FOLLOW = 10  # for the other processes, after one has failed


def process_count(wanted: int | None) -> int:
    import torch

    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if wanted and 0 < gpus < wanted:
        raise UserError(f"{wanted} processes need a GPU each, and {gpus} can be seen here; ask for fewer")
    return wanted or gpus or 1


def spread(wanted: int | None, loopback: bool = True) -> None:
    """Returns in each process that is to do the work. A process that starts others exits with their status."""
    if is_launched() or (count := process_count(wanted)) == 1:
        return
    with tempfile.TemporaryDirectory(prefix="mmrl-") as folder:
        shared = {"OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // count)), **os.environ}
        shared |= {STORE_FILE: str(Path(folder, "store")), LAUNCHER: str(os.getpid())}
        shared |= {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count)}
        if loopback:
            keep_to_loopback(shared)
        command = [sys.executable, "-P", "-m", "mmrl", *sys.argv[1:]]
        places = ({"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count))
        status = _supervise([subprocess.Popen(command, env=shared | place) for place in places])
    sys.exit(status)


def _supervise(processes: Sequence[subprocess.Popen[bytes]]) -> int:
    stopping = False

    def pass_on(number: int, _frame: object) -> None:
        nonlocal stopping
        if stopping and number == signal.SIGINT:
            for process in processes:
                process.kill()
                process.wait()
            raise KeyboardInterrupt
        stopping = True
        for process in processes:
            process.send_signal(number)

    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, pass_on)
    while not any(statuses := [process.poll() for process in processes]) and None in statuses:
        time.sleep(0.05)
    rank, status = min(enumerate(each or 0 for each in statuses), key=lambda each: (not each[1], each[1]))
    if status < 0:
        hint = "; the system does that when host memory runs out" * (-status == signal.SIGKILL)
        notice(f"error: rank {rank} was ended by {signal.Signals(-status).name}{hint}")
    deadline = time.monotonic() + _SECONDS_TO_FOLLOW * (status >= 0)
    for process in processes:
        try:
            process.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
    return status if status >= 0 else 128 - status
