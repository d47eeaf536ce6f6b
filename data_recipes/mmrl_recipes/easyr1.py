"""EasyR1's data sets."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mmrl import Row, Sample, UserError
from mmrl_recipes._records import QA_TASKS, convert_files, task_and_answer


def easyr1(path: Path, media: Path | None = None, task: str | None = None) -> Iterator[Sample | UserError]:
    """Reads rows of `problem`, `answer`, and `images` or `videos`. For other column names, use the table recipe."""

    def convert(row: Row) -> dict[str, Any]:
        fields = {
            "id": row.get("id"),
            "question": row.require("problem"),
            "videos": row.get("videos"),
            "images": row.get("images") or row.get("image"),
        }
        fields |= task_and_answer(row.require("answer"), task, has_video=bool(fields["videos"]))
        if fields["task"] in QA_TASKS:
            # EasyR1 compares answers exactly, where our default for a number is ChartQA's 5%.
            fields["verifier"] = {"tolerance": 0}
        return fields

    return convert_files(path, media, convert)
