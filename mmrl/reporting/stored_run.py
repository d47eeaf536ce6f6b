"""Reads a run folder's metrics and gallery, also while they are being written."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from pydantic import ValidationError

from mmrl.core.errors import UserError
from mmrl.run.folder import GALLERY, METRICS
from mmrl.run.gallery_items import GalleryItem
from mmrl.run.logs import damaged, is_number, read_log


@dataclass(frozen=True)
class StoredRun:
    name: str
    path: Path
    metrics: list[dict[str, float]]  # without figures that were not finite

    @classmethod
    def read(cls, path: Path, name: str) -> "StoredRun":
        if not (path / METRICS).is_file():
            raise UserError(f"{path} has no {METRICS}; give the `output` folder of a run that has begun")
        steps = (line.record for line in read_log(path / METRICS))
        return cls(name, path, [{key: value for key, value in each.items() if is_number(value)} for each in steps])

    @property
    def stage_ends(self) -> list[int]:
        """Of all but the last."""
        staged = (each for each in self.metrics if "stage" in each)
        return [int(one["step"]) for one, other in pairwise(staged) if one["stage"] != other["stage"]]

    def exhibits(self) -> Iterator[GalleryItem]:
        for place, record, _ in read_log(self.path / GALLERY):
            if record.get("version") != 1:
                raise UserError(f"{place} has the format {record.get('version')!r}; upgrade mmrl to open it")
            try:
                yield GalleryItem.model_validate(record)
            except ValidationError:
                raise damaged(place) from None
