"""Messages for the person at the terminal."""

import os
import re
import sys
from typing import TextIO

_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_following = False


def printable(text: str) -> str:
    """Escapes the characters with which a model's or a row's text could drive the terminal."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def notice(text: str, from_any_rank: bool = False) -> None:
    """Most notices are the same on all ranks, so only the leader's are shown."""
    if from_any_rank or not _following:
        show_line(printable(text), sys.stdout if in_a_notebook() else sys.stderr)


def show_line(text: str, stream: TextIO) -> None:
    """Ctrl-C also ends a `tee` that reads the stream, and the run must still be saved."""
    try:
        print(text, file=stream, flush=True)
    except BrokenPipeError:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())


def in_a_notebook() -> bool:
    """Where standard error looks like a failure, and a cell can show HTML."""
    ipython = sys.modules.get("IPython")
    return hasattr(ipython and ipython.get_ipython(), "kernel")


def mute_unless_main(rank: int) -> None:
    global _following
    _following = rank != 0
