"""Video-R1's JSON files, of questions about images and videos."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from mmrl import Row, Sample, UserError
from mmrl_recipes._records import bare_answer, convert_files

_OPTIONS: dict[str, dict[str, Any]] = {
    "multiple choice": {"kind": "choice"},
    "numerical": {"kind": "number", "tolerance": 0},
    "regression": {"kind": "regression"},
    "free-form": {"kind": "free_form"},
    "ocr": {},
}


def video_r1(path: Path, media: Path | None = None) -> Iterator[Sample | UserError]:
    """Each row keeps its own type. An absolute path from another machine is looked for under `media`, by its ending."""

    def convert(row: Row) -> dict[str, Any]:
        kind = str(row.require("problem_type")).lower()
        if kind not in _OPTIONS:
            raise UserError(f"problem_type {kind!r} is none of {', '.join(_OPTIONS)}")
        return {
            "id": row.get("problem_id"),
            "task": "ocr" if kind == "ocr" else "video_qa",
            "images" if row.get("data_type") == "image" else "videos": _located(row.require("path"), media),
            "question": row.require("problem"),
            "choices": row.get("options"),
            "answer": bare_answer(row.require("solution")),
            "verifier": _OPTIONS[kind],
        }

    return convert_files(path, media, convert)


def _located(written: str, media: Path | None) -> str:
    parts = PurePosixPath(written.replace("\\", "/")).parts
    endings = ("/".join(parts[start:]) for start in range(1, len(parts)) if media and parts[0] == "/")
    return next((ending for ending in endings if media and (media / ending).is_file()), written)
