"""Ends every process when one fails. Left alone, the others would wait in NCCL until it timed out."""

import atexit
import os
import sys
import threading
import time
import traceback
from contextlib import suppress
from typing import NoReturn

from torch.distributed import Store

from mmrl.core.console import printable
from mmrl.core.errors import UserError, exit_status
from mmrl.distributed.environment import LAUNCHER, Placement

SILENT_SECONDS = 45
_FINISHED = 1 << 40  # added to a rank's heartbeat when it leaves in good order


class Watchdog:
    """Each rank beats once a second, and watches the next rank's beat and the job's first error."""

    def __init__(self, store: Store, place: Placement) -> None:
        self._store, self._place = store, place
        self._watched = (place.rank + 1) % place.size
        self._heard = 0
        self._leaving = threading.Event()
        self._threads = [threading.Thread(target=work, daemon=True) for work in (self._beat, self._judge)]

    def start(self) -> None:
        for thread in self._threads:
            thread.start()
        atexit.register(self._finish)

    def abort(self, error: BaseException) -> NoReturn:
        if isinstance(error, UserError | KeyboardInterrupt):
            text = f"error: {error}" if isinstance(error, UserError) else str(error) or "Interrupted."
        else:
            text = f"Rank {self._place.rank} failed:\n{''.join(traceback.format_exception(error))}"
        self._fail(text.strip(), exit_status(error))

    def _fail(self, text: str, status: int) -> NoReturn:
        self._leaving.set()
        threading.Timer(8, self._exit, [text, status]).start()  # the store itself may hang
        with suppress(RuntimeError):  # or be gone, with its host
            if self._store.add("failures", 1) > 1:
                self._follow()
            _show(text)  # before the others know, since a launcher kills all when one has left
            text, report = "", f"{status} {self._place.rank} {self._place.local_rank} {text}"
            self._store.set("first failure", report)
            time.sleep(2 * (self._place.rank == 0))  # the store may live in this process
        self._exit(text, status)

    def _follow(self) -> NoReturn:
        """Another rank failed first. Each other machine's log gets its last line."""
        status, rank, local_rank, text = self._store.get("first failure").decode().split(" ", 3)
        elsewhere = int(rank) - int(local_rank) != self._place.rank - self._place.local_rank
        summary = f"Rank {rank} failed first: {text.splitlines()[-1]}"
        self._exit(summary if elsewhere and not self._place.local_rank else "", int(status))

    def _exit(self, text: str, status: int) -> NoReturn:
        _show(text)
        os._exit(status)  # an orderly exit would wait for the collectives in flight

    def _beat(self) -> None:
        while not self._leaving.wait(1):
            with suppress(RuntimeError):  # then nothing is heard, which `_judge` notices
                self._store.add(f"beat {self._place.rank}", 1)
                if self._store.add("failures", 0) and not self._leaving.is_set():
                    self._follow()
                self._heard = self._store.add(f"beat {self._watched}", 0)

    def _judge(self) -> None:
        # It counts its own ticks and not the clock's, so that a job that was suspended as a whole can go on.
        silent, last = 0, 0
        while not self._leaving.wait(1):
            silent, last = (silent + 1) * (self._heard == last < _FINISHED), self._heard
            if os.environ.get(LAUNCHER, str(os.getppid())) != str(os.getppid()):
                self._exit("", 1)
            if silent >= SILENT_SECONDS:
                self._fail(f"error: nothing has come from rank {self._watched} for {silent} seconds; is it dead?", 1)

    def _finish(self) -> None:
        self._leaving.set()
        self._threads[0].join(5)
        with suppress(RuntimeError):
            self._store.add(f"beat {self._place.rank}", _FINISHED)


def _show(text: str) -> None:
    sys.stdout.flush()
    if text:
        print(printable(text), file=sys.stderr, flush=True)
