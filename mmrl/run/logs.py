"""Reads a run's JSONL logs, also while they are being written or after a crash."""

import json
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

from mmrl.core.errors import UserError


class Line(NamedTuple):
    place: str
    record: dict[str, Any]
    end: int  # in bytes from the file's start


def read_log(path: Path) -> Iterator[Line]:
    try:
        with path.open("rb") as log:
            for number, line in enumerate(log, start=1):
                if not line.strip():
                    continue
                place = f"{path}, line {number}"
                try:
                    record = json.loads(line)
                except (ValueError, RecursionError):
                    if not line.endswith(b"\n") and b"\r" not in line:  # still being written, or cut off
                        return
                    raise damaged(place) from None
                if not isinstance(record, dict) or not is_number(record.get("step")):
                    raise damaged(place)
                yield Line(place, record, log.tell())
    except FileNotFoundError:
        return
    except OSError as error:
        raise UserError(f"cannot read {path} ({error.strerror})") from None


def lines_until(path: Path, step: int) -> Iterator[Line]:
    return takewhile(lambda line: line.record["step"] <= step, read_log(path))


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) < 1e300


def damaged(place: str) -> UserError:
    return UserError(f"{place} is not as mmrl wrote it; remove that line")
