"""Reads a time span or an order."""

import re
from itertools import islice

_TIME = re.compile(r"(?:(?<![\d\w.])(?<![\d\w.] )-)?\d++(?::\d\d){0,2}(?:\.\d++)?")
_ITEM = re.compile(r"-?\d++(?:\.\d++)?")
_OR = re.compile(r"\bor\b", re.IGNORECASE)


def parse_span(answer: str) -> tuple[float, float] | None:
    """Start and end in seconds, from `[2.5, 7]`, `from 0:02.5 to 0:07`, `{"start": 2.5, "end": 7}` and the like."""
    times = [found[0] for found in islice(_TIME.finditer(answer), 3)]
    if len(times) != 2 or max(map(len, times)) > 30 or _OR.search(answer):
        return None
    start, end = (sum(float(part) * 60**power for power, part in enumerate(time.split(":")[::-1])) for time in times)
    return (end, start) if re.match(r"""[^{]*+\{\s*+["']?end""", answer) else (start, end)


def parse_permutation(answer: str, size: int) -> list[int] | None:
    """The answer's numbers, if they are 1 to `size`, each once."""
    items = [found[0] for found in islice(_ITEM.finditer(answer), size + 1)]
    if sorted(items) != sorted(map(str, range(1, size + 1))) or _OR.search(answer):
        return None
    return list(map(int, items))
