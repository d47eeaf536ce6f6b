"""Keeps two runs out of one folder."""

import fcntl
import weakref
from pathlib import Path

from mmrl.errors import UserError
from mmrl.reporting.console import notice

_HOLDERS: weakref.WeakValueDictionary[Path, "RunLock"] = weakref.WeakValueDictionary()


class RunLock:
    """The system releases it when the process ends, however it ends.

    Within one process the newest holder takes over, so that a notebook cell can be run again.
    """

    release: "weakref.finalize[[], RunLock]"
    superseded: bool

    def __init__(self, folder: Path) -> None:
        if earlier := _HOLDERS.get(folder.resolve()):
            earlier.release()
            earlier.superseded = True
        file = (folder / ".lock").open("a")
        self.release = weakref.finalize(self, file.close)
        self.superseded = False
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"another process is training in {folder}; wait for it, or set another `output`") from None
        except OSError as error:
            notice(f"Warning: {folder} cannot be locked ({error.strerror}), so take care that no other run uses it.")
        _HOLDERS[folder.resolve()] = self
