"""Ends a command that another has started, when that one is killed."""

import os
import signal
import threading
import time

_PARENT = "MMRL_PARENT_PID"
_POLL_SECONDS = 0.2


def environment_of_a_child() -> dict[str, str]:
    return os.environ | {_PARENT: str(os.getpid())}


def stop_with_the_parent() -> None:
    """In a process with that environment, it sends itself SIGTERM once the parent is gone, so that a run is saved."""
    parent = os.environ.pop(_PARENT, None)  # this process's own children have another parent

    def watch() -> None:
        while str(os.getppid()) == parent:
            time.sleep(_POLL_SECONDS)
        os.kill(os.getpid(), signal.SIGTERM)

    if parent:
        threading.Thread(target=watch, name="mmrl-parent", daemon=True).start()
