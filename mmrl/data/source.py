"""One data set of a config, and the task that each of its rows goes to."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mmrl.config.schema import SourceConfig
from mmrl.config.validation import validate
from mmrl.data.files import read_rows
from mmrl.data.rows import row_to_sample
from mmrl.errors import UserError, located
from mmrl.registry import RECIPES, TASKS
from mmrl.sample import IMAGE_MARKER, VIDEO_MARKER, Sample
from mmrl.task import Task


@dataclass(frozen=True)
class Problem:
    """A sample with its task and options."""

    sample: Sample
    task: Task
    options: Any
    place: str  # file and line, for messages


class Router:
    """Holds the one instance of each task in a run. Options come from the row, then the source, then `tasks`."""

    def __init__(self, options: Mapping[str, Mapping[str, Any]]) -> None:
        self._options = options
        self.tasks: dict[str, Task] = {}

    def route(self, sample: Sample, source_options: Mapping[str, Any], place: str) -> Problem:
        if not sample.task:
            raise UserError("no task is named; set `task` in the row or in its source")
        if sample.task not in self.tasks:
            self.tasks[sample.task] = TASKS.get(sample.task)()
        task = self.tasks[sample.task]
        given = {**self._options.get(sample.task, {}), **source_options, **sample.verifier}
        options = validate(task.Options, given, f"{sample.task} option")
        try:
            task.check(sample, options)
        except ValueError as error:
            raise UserError(str(error)) from None
        return Problem(replace(sample, verifier=given), task, options, place)


class Source:
    def __init__(self, config: SourceConfig, router: Router) -> None:
        self.name, self.weight = config.name, config.weight
        self._problems = []
        for number, (place, sample) in enumerate(_samples(config)):
            task = sample.task or config.task or ""
            sample = replace(sample, id=sample.id or str(number), task=task, source=sample.source or self.name)
            with located(place):
                check_media(sample)
                self._problems.append(router.route(sample, config.task_options, place))
        if not self._problems:
            raise UserError(f"{config.path or self.name} has no rows")

    def __len__(self) -> int:
        return len(self._problems)

    def __getitem__(self, index: int) -> Problem:
        return self._problems[index]


def _samples(config: SourceConfig) -> Iterator[tuple[str, Sample]]:
    if config.path:
        for position, row in read_rows(config.path):
            with located(place := f"{config.path}, {position}"):
                sample = row_to_sample(row, config.path.parent)
            yield place, sample
    elif config.recipe:
        try:
            samples = list(RECIPES.get(config.recipe.name)(**config.recipe.model_extra or {}))
        except ValueError as error:
            raise UserError(f"recipe {config.recipe.name}: {error}") from None
        yield from ((f"{config.name}, row {number}", sample) for number, sample in enumerate(samples, start=1))


def check_media(sample: Sample) -> None:
    text = "".join([sample.question, *(message.content for message in sample.messages)])
    for marker, media in [(IMAGE_MARKER, sample.images), (VIDEO_MARKER, sample.videos)]:
        check_markers(text.count(marker), marker, len(media))
    for source in [*sample.images, *(video.source for video in sample.videos)]:
        if isinstance(source, Path) and not source.is_file():
            raise UserError(f"there is no file {source}; paths count from the folder of the file that holds the row")


def check_markers(markers: int, marker: str, items: int) -> None:
    if markers not in (0, items):
        raise UserError(f"the text has {markers} {marker} marker(s) for {items} {marker[1:-1]}(s); mark all or none")
