"""One data set of a config. Rows are parsed when they are drawn, so that a large file is ready at once."""

import copy
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from mmrl.config.algorithm import AlgorithmConfig
from mmrl.config.data import SourceConfig
from mmrl.config.schema import Config
from mmrl.core.errors import UserError, located
from mmrl.core.rows import ALIASES, row_to_sample
from mmrl.core.sample import IMAGE_MARKER, VIDEO_MARKER, Sample, media_of
from mmrl.data.files import JsonLines, Row, read_rows
from mmrl.data.holdout import held_out
from mmrl.data.recipes import run_recipe
from mmrl.data.routing import Problem, Router
from mmrl.data.spool import Spool


class Source:
    def __init__(self, config: SourceConfig, router: Router) -> None:
        self.config, self.name, self._router = config, config.name, router
        self.algorithm = AlgorithmConfig()  # that it is trained with, which may do without labels
        self._rows: JsonLines | Spool[Row | Sample | UserError]
        if config.path and config.path.suffix.lower() == ".jsonl":
            self._rows = JsonLines(config.path)
        else:
            self._rows = Spool()
            for item in (
                run_recipe(config.recipe, self.name) if config.recipe else read_rows(Path(config.path or ""), ALIASES)
            ):
                self._rows.append(item)
        self._numbers: Sequence[int] = range(len(self._rows))
        if not self._numbers:
            raise UserError(f"{config.path or self.name} has no rows")

    def __len__(self) -> int:
        return len(self._numbers)

    def sample(self, index: int) -> Sample:
        """The row as it was written, with the id, task and source that it leaves to the config."""
        number = self._numbers[index]
        item = self._rows[number]
        if isinstance(item, UserError):
            raise item
        if isinstance(item, Row):
            with located(item.place):
                item = row_to_sample(item, Path(self.config.path or "").parent, item.place)
        # A file's row overrides its source. A recipe only suggests a task, which a plugin of the user's may replace.
        tasks = (self.config.task, item.task) if self.config.recipe else (item.task, self.config.task)
        return replace(
            item,
            id=str(number if item.id in ("", None) else item.id),
            task=tasks[0] or tasks[1] or "",
            source=item.source or self.name,
        )

    def problem(self, index: int) -> Problem:
        """Raises UserError for whatever can be seen to be wrong without opening the media."""
        sample = self.sample(index)
        with located(sample.origin):
            check_media(sample)
            excused = self.algorithm.majority_vote or (self.algorithm.supervised and sample.completion is not None)
            return self._router.route(sample, self.config.task_options, needs_label=not excused)

    def split(self) -> tuple["Source", "Source"]:
        """The rows to train on, and those that are held out."""
        assert self.config.holdout
        with located(self.name):
            held = held_out(self._readable(), self.config.holdout, self.config.holdout_seed)
        parts = copy.copy(self), copy.copy(self)
        for side, part in enumerate(parts):
            part._numbers = [number for number, is_held in zip(self._numbers, held, strict=True) if is_held == side]
        return parts

    def _readable(self) -> Iterator[Sample | None]:
        for index in range(len(self)):
            sample = None
            with suppress(UserError):  # it is reported when training draws it
                sample = self.sample(index)
            yield sample


def open_sources(config: Config, router: Router, train: bool = True) -> tuple[list[Source], list[Source]]:
    """The training sources, and the evaluation sources with the rows held out of the former."""
    training, evaluation = [], [Source(each, router) for each in config.data.eval]
    for each in config.data.train:
        if each.holdout:
            kept, held = Source(each, router).split()
            if any(source.name == held.name for source in evaluation):
                held.name += "-held-out"
            training.append(kept)
            evaluation.append(held)
        elif train:
            training.append(Source(each, router))
    for source in training:
        source.algorithm = config.algorithm
    return training, evaluation


def check_media(sample: Sample) -> None:
    text = "".join([message.content for message in sample.messages] or [sample.question])
    for marker, media in [(IMAGE_MARKER, sample.images), (VIDEO_MARKER, sample.videos)]:
        check_markers(text.count(marker), marker, len(media))
    for source in media_of(sample):
        if isinstance(source, Path | str) and not os.path.isfile(source):
            raise UserError(f"there is no file {source}; paths count from the folder of the file that holds the row")


def check_markers(markers: int, marker: str, items: int) -> None:
    if markers not in (0, items):
        raise UserError(f"the text has {markers} {marker} marker(s) for {items} {marker[1:-1]}(s); mark all or none")
