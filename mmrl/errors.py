"""Errors that the user can mend."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class UserError(ValueError):
    """A mistake in a config, a row or a plugin. The message names the place and the mend."""


def suggestion(word: str, known: Iterable[str]) -> str:
    known = sorted(known)
    if close := difflib.get_close_matches(word.lower(), known, n=1):
        return f"did you mean '{close[0]}'?"
    return f"choose from {', '.join(known)}" if known else "there are none to choose from"


@contextmanager
def located(place: str) -> Iterator[None]:
    """Puts `place` in front of any UserError raised inside."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{place}: {error}") from error.__cause__
