"""Errors that the user can mend."""

import difflib
import importlib.util
import signal
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class UserError(ValueError):
    """A mistake in a config, a row or a plugin. The message names the place and the mend."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C or SIGTERM, at a moment when the run can be saved."""

    def __init__(self, number: int) -> None:
        super().__init__(f"Stopped by {signal.Signals(number).name}. Run the same command again to go on.")
        self.signal = number


def suggestion(word: str, known: Iterable[str]) -> str:
    known = sorted(known)
    if close := difflib.get_close_matches(word.lower(), known, n=1):
        return f"did you mean '{close[0]}'?"
    return f"choose from {', '.join(known)}" if known else "there are none to choose from"


def is_installed(package: str) -> bool:
    """A bare folder of that name, such as the `wandb/` that W&B leaves, can be imported too."""
    spec = importlib.util.find_spec(package)
    return bool(spec and spec.origin)


def install_command(package: str) -> str:
    return "pip install " + {"vllm": "'vllm>=0.32,<0.36'"}.get(package, package)


def require(package: str, needed_by: str) -> None:
    if not is_installed(package):
        raise UserError(f"{needed_by} needs {package}, which is not installed: {install_command(package)}")


@contextmanager
def located(place: str) -> Iterator[None]:
    """Puts `place` in front of any UserError raised inside."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{place}: {error}") from error.__cause__


def exit_status(error: BaseException) -> int:
    if isinstance(error, KeyboardInterrupt):
        return 128 + (error.signal if isinstance(error, Interrupted) else signal.SIGINT)
    return 2 if isinstance(error, UserError) else 1
