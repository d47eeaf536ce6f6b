"""QVHighlights' moment retrieval annotations."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mmrl import Row, Sample, UserError
from mmrl_recipes._folders import video_named
from mmrl_recipes._records import convert_files


def qvhighlights(path: Path, media: Path | None = None) -> Iterator[Sample | UserError]:
    """`media` holds the released clips, each named by its `vid`. Any of a query's windows is accepted."""

    def convert(row: Row) -> dict[str, Any]:
        return {
            "id": row.get("qid"),
            "task": "temporal_grounding",
            "videos": video_named(media or path.parent, row.require("vid")),
            "question": row.require("query"),
            "answer": row.require("relevant_windows"),
        }

    return convert_files(path, media, convert)
