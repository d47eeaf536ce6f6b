"""Turns Ctrl-C and SIGTERM into an exception, raised only where the run can still be saved."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from mmrl.core.console import notice
from mmrl.core.errors import Interrupted
from mmrl.distributed.cluster import Cluster
from mmrl.distributed.environment import LAUNCHER


class Interrupts:
    def __init__(self, cluster: Cluster, at_once: bool) -> None:
        """`at_once` if a step can be dropped anywhere, which other ranks, DeepSpeed and vLLM do not allow."""
        self._cluster, self._at_once = cluster, at_once
        self._signal, self._stopping, self._open = 0, False, False

    @contextmanager
    def caught(self) -> Iterator[None]:
        """Signals wait for the next `check`, except within `allowed`."""
        on_main_thread = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if on_main_thread else ()
        if signal.getsignal(signal.SIGINT) != self._receive:  # an error may have overtaken the last call's signal
            self._signal = 0
        previous = {number: signal.signal(number, self._receive) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    @contextmanager
    def allowed(self) -> Iterator[None]:
        """Around work that changes nothing that lasts."""
        self.check()
        self._open = self._at_once
        try:
            yield
        finally:
            self._open = False

    def check(self) -> None:
        if number := max(self._cluster.all_gather(self._signal)):
            self._signal = 0
            raise Interrupted(number)

    def _receive(self, number: int, _frame: object) -> None:
        # The terminal and our launcher may each deliver one Ctrl-C, so it is the launcher that counts them.
        if self._stopping and LAUNCHER in os.environ:
            return
        self._stopping = True
        if self._open:
            self._open = False
            raise Interrupted(number)
        if self._signal and number == signal.SIGINT:
            self._signal = 0
            raise KeyboardInterrupt
        self._signal = number
        notice("Stopping as soon as the run can be saved. Ctrl-C again leaves without saving.")
