"""Keeps two runs out of one folder."""

import fcntl
import os
import weakref
from pathlib import Path

from mmrl.core.console import notice
from mmrl.core.errors import UserError

_LOCKS: weakref.WeakSet["RunLock"] = weakref.WeakSet()


class RunLock:
    """The system releases it when the process ends, however it ends.

    Holders in one process share it until one takes over, so that a notebook cell can be run again, and can fail.
    """

    release: "weakref.finalize[[], RunLock]"
    superseded: bool

    def __init__(self, folder: Path) -> None:
        self._folder, self._file = folder.resolve(), (folder / ".lock").open("a")
        self.release = weakref.finalize(self, self._file.close)
        self.superseded = False
        for other in self._others():
            if other.release.alive and os.path.sameopenfile(other._file.fileno(), self._file.fileno()):
                os.dup2(other._file.fileno(), self._file.fileno(), inheritable=False)
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"another process is training in {folder}; wait for it, or set another `output`") from None
        except OSError as error:
            notice(f"Warning: {folder} cannot be locked ({error.strerror}), so take care that no other run uses it.")
        _LOCKS.add(self)

    def take_over(self) -> None:
        for other in self._others():
            other.release()
            other.superseded = True

    def _others(self) -> list["RunLock"]:
        return [each for each in _LOCKS if each._folder == self._folder and each is not self]
