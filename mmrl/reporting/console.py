"""Messages for the person at the terminal."""

import re
import sys

_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Escapes the characters with which a model's or a row's text could drive the terminal."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def notice(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)
