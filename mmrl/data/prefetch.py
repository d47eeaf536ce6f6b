"""Decodes media in threads, ahead of the step that needs it."""

import os
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice

from mmrl.config.schema import Config
from mmrl.data.clips import Clip, read_clip
from mmrl.data.images import load_image
from mmrl.data.routing import Problem
from mmrl.data.source import Source
from mmrl.errors import UserError, located
from mmrl.task import makes_problems

RowKey = tuple[Source, int]


@dataclass(frozen=True)
class Decoded:
    problem: Problem  # its images are open
    clips: list[Clip] | None  # None if the task may yet cut the videos up

    @property
    def size(self) -> int:
        pictures = [*self.problem.sample.images, *(frame for clip in self.clips or [] for frame in clip.frames)]
        return sum(4 * picture.width * picture.height for picture in pictures)


def decode(problem: Problem, config: Config) -> Decoded:
    sample = problem.sample
    with located(sample.origin):
        opened = replace(problem, sample=replace(sample, images=list(map(load_image, sample.images))))
        if makes_problems(problem.task):
            return Decoded(opened, None)
        return Decoded(opened, [read_clip(video, config) for video in sample.videos])


class Prefetcher:
    """Only decoding leaves the calling thread. Tasks' hooks do not, so the workers cannot change a run's results."""

    def __init__(self, config: Config) -> None:
        self._config = config
        workers = config.data.workers
        self._workers = min(8, max(1, (os.cpu_count() or 1) // 4)) if workers is None else workers
        self._pool = ThreadPoolExecutor(max(1, self._workers), "mmrl-decode")
        self._waiting: dict[RowKey, Future[Decoded]] = {}
        self._largest = 0

    def take(self, row: RowKey, upcoming: Iterable[RowKey]) -> Decoded:
        """Raises UserError for a bad row. `upcoming` is read only as far as memory allows."""
        future = self._waiting.pop(row, None)
        self._start(upcoming)
        decoded = future.result() if future else decode(row[0].problem(row[1]), self._config)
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
                    self._waiting[row] = self._pool.submit(decode, row[0].problem(row[1]), self._config)
