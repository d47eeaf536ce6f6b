"""A plain folder of images or videos, with no labels."""

from collections.abc import Iterator
from pathlib import Path

from mmrl import LeftOut, Sample, Video
from mmrl_recipes._folders import IMAGES, VIDEOS, files_in


def media_folder(root: Path) -> Iterator[Sample | LeftOut]:
    for path in files_in(root):
        name, suffix = path.relative_to(root).as_posix(), path.suffix.lower()
        if suffix in IMAGES | VIDEOS:
            images, videos = ([path], []) if suffix in IMAGES else ([], [Video(path)])
            yield Sample(id=name, task="jigsaw", images=images, videos=videos, origin=str(path))
        else:
            yield LeftOut("files that are neither images nor videos")
