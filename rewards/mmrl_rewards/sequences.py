"""Reads a time span or an order."""

import re
from itertools import islice

_TIME = re.compile(r"(?:(?<![\d\w.])(?<![\d\w.] )-)?\d++(?::\d\d){0,2}(?:\.\d++)?")
_END_COMES_FIRST = re.compile(r"""[^{]*+\{\s*+["']?end""")
_ITEM = re.compile(r"-?\d++(?:\.\d++)?")
_OR = re.compile(r"\bor\b", re.IGNORECASE)


def parse_span(answer: str) -> tuple[float, float] | None:
    """Returns the start and the end in seconds, or None if the answer is not one span.

    It reads `[2.5, 7]`, `from 0:02.5 to 0:07`, `{"start": 2.5, "end": 7}` and the like.
    """
    times = [match[0] for match in islice(_TIME.finditer(answer), 3)]
    if len(times) != 2 or max(map(len, times)) > 30 or _OR.search(answer):
        return None
    if _END_COMES_FIRST.match(answer):
        times.reverse()
    return _seconds(times[0]), _seconds(times[1])


def _seconds(time: str) -> float:
    """Converts `seconds`, `minutes:seconds` or `hours:minutes:seconds`."""
    return sum(float(part) * 60**power for power, part in enumerate(reversed(time.split(":"))))


def parse_permutation(answer: str, size: int) -> list[int] | None:
    """Returns the answer's numbers if they are 1 to `size`, each once, and otherwise None."""
    items = [match[0] for match in islice(_ITEM.finditer(answer), size + 1)]
    expected = [str(number) for number in range(1, size + 1)]
    if sorted(items) != sorted(expected) or _OR.search(answer):
        return None
    return [int(item) for item in items]
