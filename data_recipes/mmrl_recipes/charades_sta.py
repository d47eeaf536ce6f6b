"""Charades-STA: lines of `VIDEO start end##sentence`."""

from collections.abc import Iterator
from pathlib import Path

from mmrl import Sample, UserError, Video, read_text
from mmrl_recipes._boxes import numbers
from mmrl_recipes._folders import video_named


def charades_sta(path: Path, media: Path | None = None) -> Iterator[Sample | UserError]:
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        if not line.strip():
            continue
        head, _, sentence = line.partition("##")
        origin = f"{path}, line {number}"
        try:
            name, *times = head.split()
            span = list(numbers(times, 2))
        except ValueError:
            span = []
        if not span or not sentence.strip():
            yield UserError(f"{origin}: expected `VIDEO start end##sentence`, not {line[:80]!r}")
            continue
        video = Video(video_named(media or path.parent, name))
        yield Sample(
            id=str(number),
            task="temporal_grounding",
            videos=[video],
            question=sentence.strip(),
            answer=span,
            origin=origin,
        )
