"""Keeps two commands from writing one output."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mmrl.core.errors import UserError


@contextmanager
def locked(path: Path, message: str) -> Iterator[None]:
    """Raises UserError with the message if another process holds this file or folder. A kill releases the lock."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(message) from None
        except OSError:  # some network disks have no locks, and are still good for one command at a time
            pass
        yield
    finally:
        os.close(descriptor)
