"""Finds a stored config's files again after its run, or the whole project, has been moved.

A run stores absolute paths. Their place relative to the run folder usually outlives a move.
"""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

_STORED_CONFIG = re.compile(r"config(-until-step-\d+)?\.yaml")
_SECTIONS_WITH_PATHS = ("model", "data", "algorithm", "stages", "distributed", "plugins")


def is_a_run(folder: Path) -> bool:
    """Tells whether a run has begun in this folder."""
    has_logs = (folder / "metrics.jsonl").is_file() or (folder / "checkpoints").is_dir()
    return has_logs and (folder / "config.yaml").is_file()


def run_that_stored(file: Path, values: Mapping[str, Any]) -> Path | None:
    """Returns the run folder in which mmrl wrote this config file, or None if it is a user's own."""
    is_resolved = values.keys() >= {"version", "output", *_SECTIONS_WITH_PATHS}
    if not is_resolved or not is_absolute_path(values["output"]) or not _STORED_CONFIG.fullmatch(file.name):
        return None
    folder = file.parent
    if folder.parent.name == "evaluations":
        return folder.parent.parent
    return folder if is_a_run(folder) else None


def relocated(values: Mapping[str, Any], run: Path) -> dict[str, Any]:
    """Returns a stored config with `run` as its output. A file that is gone is looked for around that folder."""
    old_run = Path(values["output"])

    def found(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: found(item) for key, item in value.items()}
        if isinstance(value, list):
            return [found(item) for item in value]
        if not is_absolute_path(value) or os.path.exists(value):
            return value
        existing = [place for place in places_after_a_move(value, old_run, run) if os.path.exists(place)]
        return existing[0] if existing else value

    moved = {section: found(values[section]) for section in _SECTIONS_WITH_PATHS if section in values}
    return {**values, **moved, "output": str(run)}


def places_after_a_move(path: str, old_run: Path, new_run: Path) -> list[str]:
    """Returns where a file may be now, if it has moved with its run. The likeliest place is first."""
    if old_run == new_run:
        return []
    same_distance = os.path.normpath(new_run / os.path.relpath(path, old_run))
    # The run may also have gone deeper into the project, or less deep.
    within_project = os.path.relpath(path, os.path.commonpath([path, old_run]))
    return [same_distance, *(os.path.normpath(folder / within_project) for folder in new_run.parents)]


def is_absolute_path(value: Any) -> bool:
    return isinstance(value, str) and os.path.isabs(value)
