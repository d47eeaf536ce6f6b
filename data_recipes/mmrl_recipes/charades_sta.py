"""Charades-STA: lines of `VIDEO start end##sentence`."""

from collections.abc import Iterator
from pathlib import Path

from mmrl import Sample, UserError, Video, read_text
from mmrl_recipes._boxes import parse_numbers
from mmrl_recipes._folders import find_video


def charades_sta(path: Path, media: Path | None = None) -> Iterator[Sample | UserError]:
    """Yields a temporal grounding row for each line. `media` is the folder of the videos."""
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        if not line.strip():
            continue
        origin = f"{path}, line {number}"
        head, _, sentence = line.partition("##")
        try:
            name, *times = head.split()
            span = list(parse_numbers(times, 2))
        except ValueError:
            span = []
        if not span or not sentence.strip():
            yield UserError(f"{origin}: expected `VIDEO start end##sentence`, not {line[:80]!r}")
            continue
        yield Sample(
            id=str(number),
            task="temporal_grounding",
            videos=[Video(find_video(media or path.parent, name))],
            question=sentence.strip(),
            answer=span,
            origin=origin,
        )
