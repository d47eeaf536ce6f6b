"""Reads a run folder's metrics and gallery, also while they are being written."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from mmrl.errors import UserError
from mmrl.reporting.exhibits import Exhibit
from mmrl.reporting.run_folder import GALLERY, METRICS


@dataclass(frozen=True)
class StoredRun:
    name: str
    path: Path
    metrics: list[dict[str, float]]  # without figures that were not finite

    @classmethod
    def read(cls, path: Path, name: str) -> "StoredRun":
        if not (path / METRICS).is_file():
            raise UserError(f"{path} has no {METRICS}; give the `output` folder of a run that has begun")
        steps = (record for _, record in _records(path / METRICS))
        return cls(name, path, [{key: value for key, value in each.items() if _is_number(value)} for each in steps])

    @property
    def stage_ends(self) -> list[int]:
        """Of all but the last."""
        staged = (each for each in self.metrics if "stage" in each)
        return [int(one["step"]) for one, other in pairwise(staged) if one["stage"] != other["stage"]]

    def exhibits(self) -> Iterator[Exhibit]:
        for place, record in _records(self.path / GALLERY) if (self.path / GALLERY).exists() else []:
            if record.get("version") != 1:
                raise UserError(f"{place} has the format {record.get('version')!r}; upgrade mmrl to open it")
            try:
                yield Exhibit.model_validate(record)
            except ValidationError:
                raise _damaged(place) from None


def _records(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    try:
        with path.open("rb") as log:
            for number, line in enumerate(log, start=1):
                if not line.strip():
                    continue
                place = f"{path}, line {number}"
                try:
                    record = json.loads(line)
                except (ValueError, RecursionError):
                    if not line.endswith(b"\n"):  # it is still being written
                        return
                    raise _damaged(place) from None
                if not isinstance(record, dict) or not _is_number(record.get("step")):
                    raise _damaged(place)
                yield place, record
    except OSError as error:
        raise UserError(f"cannot read {path} ({error.strerror})") from None


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) < 1e300


def _damaged(place: str) -> UserError:
    return UserError(f"{place} is not as mmrl wrote it; remove that line")
