"""QVHighlights' moment retrieval annotations."""

from collections.abc import Iterator
from pathlib import Path

from mmrl import Row, Sample, UserError
from mmrl_recipes._folders import find_video
from mmrl_recipes._paths import takes_text_paths
from mmrl_recipes._records import convert_files
from mmrl_recipes._spans import with_clipped_spans
from mmrl_rewards import as_number


@takes_text_paths
def qvhighlights(path: Path, media: Path | None = None) -> Iterator[Sample | UserError]:
    """Yields a row for each query, which accepts any of its windows. `media` holds the clips, each named by `vid`."""
    stated_durations: dict[Path, float] = {}

    def convert(row: Row, folder: Path) -> list[Sample]:
        video = find_video(media or path.parent, str(row.require("vid")).strip())
        stated_durations[video] = as_number(row.get("duration")) or 0
        fields = {
            "id": row.get("qid"),
            "task": "temporal_grounding",
            "videos": video,
            "question": row.require("query"),
            "answer": row.require("relevant_windows"),
        }
        return [Sample.from_row(fields, folder, row.place)]

    return with_clipped_spans(convert_files(path, media, convert), stated_durations)
