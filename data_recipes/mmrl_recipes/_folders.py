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
    """Returns the files at any depth, sorted. Hidden ones, such as those that macOS adds to an archive, are skipped."""
    if not folder.is_dir():
        raise UserError(f"there is no folder {folder}")
    files = []
    for parent, subfolders, names in os.walk(folder, followlinks=True):
        real_parent = Path(parent).resolve()
        subfolders[:] = [name for name in subfolders if _should_enter(real_parent, name)]
        files += [Path(parent, name) for name in names if not name.startswith(".")]
    return sorted(file for file in files if suffixes is None or file.suffix.lower() in suffixes)


def _should_enter(real_parent: Path, name: str) -> bool:
    if name.startswith((".", "__MACOSX")):
        return False
    links_upwards = real_parent.is_relative_to((real_parent / name).resolve())
    return not links_upwards


def find_child(folder: Path, *names: str) -> Path | None:
    """Returns the first of these names that the folder holds, or None."""
    if not folder.is_dir():
        return None
    children = {path.name.lower(): path for path in sorted(folder.iterdir())}
    for name in names:
        if name.lower() in children:
            return children[name.lower()]
    return None


class FileIndex:
    """Looks up a folder's files by name, with or without the suffix."""

    def __init__(self, folder: Path, suffixes: Collection[str]) -> None:
        self._folder = folder
        self.paths = files_in(folder, suffixes)
        self._by_name = defaultdict(list)
        for path in self.paths:
            self._by_name[path.name.lower()].append(path)
            self._by_name[path.stem.lower()].append(path)

    def find(self, *names: str) -> Path:
        """Returns the file of the first name that fits exactly one. Raises UserError if no name does."""
        candidates = [self._by_name.get(name.lower(), []) for name in names]
        for paths in candidates:
            if len(paths) == 1:
                return paths[0]
        for paths in candidates:
            if paths:
                raise UserError(f"{paths[0]} and {paths[1]} have the same name; rename or remove one")
        raise UserError(f"{self._folder} has no file called {names[0]}")


def find_video(folder: Path, name: str) -> Path:
    """Returns the file with this name and a video's suffix, or else an MP4's path, which is reported as missing."""
    for suffix in [".mp4", *sorted(VIDEOS)]:
        for spelling in [suffix, suffix.upper()]:
            path = folder / f"{name}{spelling}"
            if path.is_file():
                return path
    return folder / f"{name}.mp4"


def refuse_mixed_splits(folder: Path, names: Iterable[str], example: Path) -> None:
    """Raises UserError if these paths inside the folder name several splits, lest the test set be trained on."""
    splits: set[str] = set()
    for name in names:
        splits.update(split[:3] for split in _SPLIT.findall(name.lower()))  # "val" and "validation" are one split
    if len(splits) > 1:
        raise UserError(f"{folder} holds several splits, such as train and test; give only one, as in {example}")
