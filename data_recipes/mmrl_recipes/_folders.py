"""Finds files in folders, whatever the case of their names."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path

from mmrl import UserError

IMAGES = {".jpg", ".jpeg", ".png", ".webp", ".avif", ".gif", ".bmp", ".tif", ".tiff", ".mpo", ".ppm", ".pgm", ".jp2"}
VIDEOS = {".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".flv", ".wmv", ".ogv"}
_SPLIT = re.compile(r"(?<![a-z])(train|training|test|testing|val|valid|validation|dev)(?![a-z])")


def files_in(folder: Path, suffixes: Collection[str] | None = None) -> list[Path]:
    """At any depth and in order. Hidden files, such as those that macOS adds to an archive, are not data."""
    if not folder.is_dir():
        raise UserError(f"there is no folder {folder}")
    found = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        real = Path(parent).resolve()
        visible = (name for name in folders if not name.startswith((".", "__MACOSX")))
        folders[:] = [name for name in visible if not real.is_relative_to((real / name).resolve())]  # no link loops
        found += [Path(parent, name) for name in names if not name.startswith(".")]
    return sorted(path for path in found if suffixes is None or path.suffix.lower() in suffixes)


def child(folder: Path, *names: str) -> Path | None:
    """The first of these names that the folder holds."""
    children = {path.name.lower(): path for path in sorted(folder.iterdir())} if folder.is_dir() else {}
    return next((children[name.lower()] for name in names if name.lower() in children), None)


class ByName:
    """A folder's files, looked up by name with or without the suffix."""

    def __init__(self, folder: Path, suffixes: Collection[str]) -> None:
        self._folder, self.paths = folder, files_in(folder, suffixes)
        self._named = defaultdict(list)
        for path in self.paths:
            for name in path.name, path.stem:
                self._named[name.lower()].append(path)

    def find(self, *names: str) -> Path:
        """The first name that fits exactly one file."""
        found = [self._named.get(name.lower(), []) for name in names]
        if unique := [paths[0] for paths in found if len(paths) == 1]:
            return unique[0]
        if several := [paths for paths in found if paths]:
            raise UserError(f"{several[0][0]} and {several[0][1]} both fit; rename or remove one")
        raise UserError(f"{self._folder} has no file called {names[0]}")


def video_named(folder: Path, name: str) -> Path:
    """The file that has this name and a video's suffix; the MP4 if there is none, so that its absence is reported."""
    suffixes = [case for suffix in [".mp4", *sorted(VIDEOS)] for case in (suffix, suffix.upper())]
    return next((path for suffix in suffixes if (path := folder / f"{name}{suffix}").is_file()), folder / f"{name}.mp4")


def refuse_mixed_splits(folder: Path, names: Iterable[str], example: Path) -> None:
    """`names` are paths inside the folder. Reading them all would put the test set into training."""
    found = sorted({split[:3] for name in names for split in _SPLIT.findall(name.lower())})
    if len(found) > 1:
        raise UserError(f"{folder} holds several splits, such as train and test; give only one, as in {example}")
