"""Video-R1's JSON files, of questions about images and videos."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from mmrl import Row, Sample, UserError
from mmrl_recipes._records import bare_answer, convert_files

_OPTIONS: dict[str, dict[str, Any]] = {  # the task options for each `problem_type`
    "multiple choice": {"kind": "choice"},
    "numerical": {"kind": "number", "tolerance": 0},
    "regression": {"kind": "regression"},
    "free-form": {"kind": "free_form"},
    "ocr": {},
}


def video_r1(path: Path, media: Path | None = None) -> Iterator[Sample | UserError]:
    """Yields rows that are each scored as their `problem_type` says. `media` is the folder of the images and videos."""

    def convert(row: Row) -> dict[str, Any]:
        problem_type = str(row.require("problem_type")).lower()
        if problem_type not in _OPTIONS:
            raise UserError(f"problem_type {problem_type!r} is none of {', '.join(_OPTIONS)}")
        media_field = "images" if row.get("data_type") == "image" else "videos"
        return {
            "id": row.get("problem_id"),
            "task": "ocr" if problem_type == "ocr" else "video_qa",
            media_field: _local_path(row.require("path"), media),
            "question": row.require("problem"),
            "choices": row.get("options"),
            "answer": bare_answer(row.require("solution")),
            "verifier": _OPTIONS[problem_type],
        }

    return convert_files(path, media, convert)


def _local_path(written: str, media: Path | None) -> str:
    """For an absolute path from another machine, returns its longest ending that exists under `media`."""
    parts = PurePosixPath(written.replace("\\", "/")).parts
    if media and parts and parts[0] == "/":
        for start in range(1, len(parts)):
            ending = "/".join(parts[start:])
            if (media / ending).is_file():
                return ending
    return written
