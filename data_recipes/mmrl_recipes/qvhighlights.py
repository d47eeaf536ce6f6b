"""QVHighlights' moment retrieval annotations."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mmrl import Row, Sample, UserError
from mmrl_recipes._folders import find_video
from mmrl_recipes._records import convert_files


def qvhighlights(path: Path, media: Path | None = None) -> Iterator[Sample | UserError]:
    """Yields a row for each query, which accepts any of its windows. `media` holds the clips, each named by `vid`."""

    def convert(row: Row) -> dict[str, Any]:
        return {
            "id": row.get("qid"),
            "task": "temporal_grounding",
            "videos": find_video(media or path.parent, row.require("vid")),
            "question": row.require("query"),
            "answer": row.require("relevant_windows"),
        }

    return convert_files(path, media, convert)
