"""Decodes and resizes media in threads, ahead of the step that needs it."""

import os
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Protocol

from PIL import Image

from mmrl.config.schema import Config
from mmrl.core.errors import UserError, located
from mmrl.core.frame import Frame
from mmrl.core.task import makes_problems
from mmrl.core.video import Clip, ResizedMedia
from mmrl.data.clips import read_clip
from mmrl.data.images import LazyImage, load_image
from mmrl.data.routing import Problem
from mmrl.data.source import Source

RowKey = tuple[Source, int]


class Resizer(Protocol):
    """The part of a model family that decides how large the model sees its media."""

    def frames(self, images: Sequence[Image.Image], clips: Sequence[Clip]) -> list[Frame]: ...

    def resize(self, images: Sequence[Image.Image], clips: Sequence[Clip]) -> ResizedMedia: ...


@dataclass(frozen=True)
class Decoded:
    """A row with its media. Where the task may yet make other media from it, nothing is resized."""

    problem: Problem  # its sample has PIL images
    frames: list[Frame]
    resized: ResizedMedia | None
    size: int  # in bytes, roughly


def decode(problem: Problem, config: Config, resizer: Resizer) -> Decoded:
    sample = problem.sample
    with located(sample.origin):
        images = [load_image(source) for source in sample.images]
        if makes_problems(problem.task):
            return Decoded(replace(problem, sample=replace(sample, images=images)), [], None, _bytes(images))
        clips = [read_clip(video, config) for video in sample.videos]
        frames = resizer.frames(images, clips)
        resized = resizer.resize(images, clips)
    # Few tasks read the pixels, and a step's photos at full size would take gigabytes.
    lazy = [LazyImage(source, image.size, image.info) for source, image in zip(sample.images, images, strict=True)]
    embedded = [source for source in sample.images if isinstance(source, Image.Image)]
    size = _bytes([*resized.pictures, *embedded])
    return Decoded(replace(problem, sample=replace(sample, images=lazy)), frames, resized, size)


def worker_count(config: Config) -> int:
    if config.data.workers is None:
        return min(8, max(1, (os.cpu_count() or 1) // 4))
    return config.data.workers


def _bytes(pictures: Iterable[Image.Image]) -> int:
    return sum(4 * picture.width * picture.height for picture in pictures)


class Prefetcher:
    """Tasks' hooks never leave the calling thread, so the workers cannot change a run's results."""

    def __init__(self, config: Config, resizer: Resizer) -> None:
        self._config = config
        self._resizer = resizer
        self._workers = worker_count(config)
        self._pool = ThreadPoolExecutor(max(1, self._workers), "mmrl-decode")
        self._waiting: dict[RowKey, Future[Decoded]] = {}
        self._largest = 0

    def take(self, row: RowKey, upcoming: Iterable[RowKey]) -> Decoded:
        """Raises UserError for a bad row. `upcoming` is read only as far as memory allows."""
        future = self._waiting.pop(row, None)
        self._start(upcoming)
        decoded = future.result() if future else decode(row[0].problem(row[1]), self._config, self._resizer)
        self._largest = max(self._largest, decoded.size, 1)
        return decoded

    def _start(self, upcoming: Iterable[RowKey]) -> None:
        room = max(1, (self._config.data.prefetch_mb << 20) // self._largest) if self._largest else self._workers
        wanted = dict.fromkeys(islice(upcoming, room if self._workers else 0))
        for row in self._waiting.keys() - wanted.keys():
            self._waiting.pop(row).cancel()
        for row in wanted:
            if row not in self._waiting:
                with suppress(UserError):  # raised again when the row is taken
                    self._waiting[row] = self._pool.submit(decode, row[0].problem(row[1]), self._config, self._resizer)
