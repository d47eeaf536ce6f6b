"""Splits rows so that no image or video is on both sides."""

import hashlib
import io
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO

from mmrl.core.errors import UserError
from mmrl.core.sample import Sample, media_of

_PIECE = 4096


def held_out(samples: Iterable[Sample | None], share: float, seed: int) -> list[bool]:
    """Whether each sample is held out. None stands for a row that cannot be read, which stays in training."""
    parents: dict[bytes, bytes] = {}

    def root(key: bytes) -> bytes:
        while parents.setdefault(key, key) != key:
            parents[key] = parents[parents[key]]
            key = parents[key]
        return key

    firsts: list[bytes | None] = []
    for sample in samples:
        keys = [hashlib.sha256(b"%d " % seed + name).digest()[:12] for name in _names(sample)] if sample else []
        roots = sorted(map(root, keys))
        parents |= dict.fromkeys(roots, roots[0]) if roots else {}
        firsts.append(keys[0] if keys else None)
    families = [key and hashlib.sha256(root(key)).digest() for key in firsts]
    distinct = sorted(set(filter(None, families)))
    if len(distinct) < 2:
        raise UserError("holdout: all rows are linked by the media that they share, so they cannot be split")
    # A row's side depends on its own media alone, so sources that share images agree. Neither side is left empty.
    chosen = {distinct[0], *(family for family in distinct[:-1] if int.from_bytes(family) < share * 2**256)}
    return [family in chosen for family in families]


def content_digest(media: Any) -> bytes:
    """Of all its content, for telling whether two sources share it, even under other names."""
    if isinstance(media, Path | str):
        return _file_digest(Path(media))
    return hashlib.sha256(media if isinstance(media, bytes) else media.tobytes()).digest()


@lru_cache(maxsize=256)
def _file_digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _names(sample: Sample) -> list[bytes]:
    """What ties a row to others: its media, its `group` field, or else its text."""
    groups = [
        value for key, value in sample.extra.items() if key.strip().lower() == "group" and value not in (None, "")
    ]
    names = [*map(_fingerprint, media_of(sample)), *(ascii(f"group {value}").encode() for value in groups)]
    return names or [ascii((sample.question, sample.messages)).encode()]


def _fingerprint(media: Any) -> bytes:
    """By content, so that copies stay together and the split is the same wherever the data lies."""
    if isinstance(media, Path | str):
        return _file_fingerprint(Path(media))
    return _sampled(io.BytesIO(media if isinstance(media, bytes) else media.tobytes()))


def _file_fingerprint(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return _sampled(file)
    except OSError:
        return ascii(path.name).encode()


def _sampled(file: BinaryIO) -> bytes:
    """Its size and four pieces of it, since reading every video whole would take hours."""
    size = file.seek(0, io.SEEK_END)
    pieces = [b"%d " % size]
    for third in range(4):
        file.seek(max(0, size - _PIECE) * third // 3)
        pieces.append(file.read(_PIECE))
    return b"".join(pieces)
