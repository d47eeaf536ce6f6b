"""Splits rows so that no image or video is on both sides."""

import hashlib
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from mmrl.errors import UserError
from mmrl.sample import Sample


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
    families = [key and root(key) for key in firsts]
    sizes = Counter(filter(None, families))
    if len(sizes) < 2:
        raise UserError("holdout: all rows are linked by the media that they share, so they cannot be split")
    chosen, taken, wanted = set(), 0, max(1, round(share * sizes.total()))
    for family in sorted(sizes):  # the keys are seeded hashes, so this order is random
        if abs(taken + sizes[family] - wanted) <= abs(taken - wanted) and taken + sizes[family] < sizes.total():
            chosen.add(family)
            taken += sizes[family]
    chosen = chosen or {min(sorted(sizes), key=sizes.__getitem__)}
    return [family in chosen for family in families]


def _names(sample: Sample) -> list[bytes]:
    """What ties a row to others: its media, its `group` field, or else its text."""
    media = [*sample.images, *(video.source for video in sample.videos)]
    names = list(map(_name, media)) + [
        f"group {sample.extra[key]}".encode() for key in ["group"] if sample.extra.get(key)
    ]
    return names or [repr((sample.question, sample.messages)).encode()]


def _name(media: Any) -> bytes:
    if isinstance(media, Path | str):
        return ascii(Path(media).name).encode()  # not the folder, so that the split is the same wherever the data lies
    return media if isinstance(media, bytes) else bytes(media.tobytes())
