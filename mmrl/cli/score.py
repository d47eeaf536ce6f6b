"""`mmrl score` computes the rewards of given completions, without a model."""

import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from mmrl.config.data import SourceConfig
from mmrl.config.loading import check_tasks, read_values
from mmrl.config.schema import Config
from mmrl.config.stages import stages_of
from mmrl.config.validation import validate
from mmrl.core.errors import UserError, located
from mmrl.core.frame import Frame
from mmrl.core.group import Completion, Context, Group
from mmrl.core.rows import ALIASES, row_to_sample
from mmrl.data.files import read_rows
from mmrl.data.images import open_image
from mmrl.data.routing import Router
from mmrl.scoring.scorer import Scorer

_ROWS_PER_BATCH = 64  # async verifiers run concurrently within a batch
_UNKNOWN_SIZE = (0, 0)


def print_scores(file: Path, normalised: bool, config: str | None, progress: float) -> int:
    """Prints a JSON line for each row, and returns the exit status: 1 if a verifier failed on any row, or else 0.

    `normalised` says that the completions write coordinates from 0 to 1000, and not in pixels.
    """
    stdout = sys.stdout
    status = 0
    with redirect_stdout(sys.stderr):  # keeps whatever a plugin prints out of the result
        task_options, sources = _read_config(config) if config else ({}, [])
        router = Router(task_options)
        scorer = Scorer(router.tasks, stop_on_errors=False)
        groups = _read_groups(file, router, sources, normalised, progress)
        while batch := list(islice(groups, _ROWS_PER_BATCH)):
            scorer.score(batch, think_opened=[None] * len(batch))
            for group in batch:
                result = _result(group)
                print(json.dumps(result), file=stdout)
                if "error" in result:
                    status = 1
    return status


def _result(group: Group) -> dict[str, Any]:
    completion = group.completions[0]
    result: dict[str, Any] = {
        "id": group.sample.id,
        "reward": completion.reward,
        "accuracy": completion.accuracy,
        "format": completion.format,
        "parts": completion.parts,
    }
    if completion.error:
        result["error"] = completion.error
    return result


def _read_config(name: str) -> tuple[dict[str, dict[str, Any]], list[SourceConfig]]:
    """Loads the config's plugins, and returns its last stage's task options and all its sources, last stage first."""
    values, _ = read_values(name)
    # Scoring needs no model and no data, so placeholders fill in for those that the config leaves out.
    data = values.get("data") or {}
    if isinstance(data, dict):
        data = {"train": "none"} | data
    values["data"] = data
    with located(name):
        config = validate(Config, {"model": {"name": "none"}} | values)
        stages = stages_of(config)
        task_options = stages[-1].config.tasks
        check_tasks(config.plugins, task_options)
    sources: list[SourceConfig] = []
    for stage in reversed(stages):
        sources += stage.config.data.train
        sources += stage.config.data.eval
    return task_options, sources


def _read_groups(
    file: Path, router: Router, sources: list[SourceConfig], normalised: bool, progress: float
) -> Iterator[Group]:
    """Yields each row as a group with one completion.

    A row takes its task and options from the config's source that it names, or else from the source that reads `file`.
    """
    sources_by_name: dict[str, SourceConfig] = {}
    for named_source in sources:
        sources_by_name.setdefault(named_source.name, named_source)
    source_of_file = _source_that_reads(file, sources)
    folder = file.parent

    for index, row in enumerate(read_rows(file, ALIASES)):
        with located(row.place):
            sample = row_to_sample(row, folder, row.place)
            if sample.completion is None:
                raise UserError("the row has no `completion` to score")
            source = sources_by_name.get(sample.source, source_of_file)
            source_task = source.task if source else None
            source_options = source.task_options if source else {}
            sample = replace(
                sample,
                id=sample.id or str(index),
                source=sample.source or file.stem,
                task=sample.task or source_task or "",
                images=[_open_if_present(image) for image in sample.images],
            )
            problem = router.route(sample, source_options)
        context = Context(problem.options, progress, training=True, frames=_frames(sample.images, normalised))
        yield Group(problem.sample, context, [Completion(str(sample.completion))])


def _source_that_reads(file: Path, sources: Sequence[SourceConfig]) -> SourceConfig | None:
    for source in sources:
        if source.path and source.path.resolve() == file.resolve():
            return source
    return None


def _open_if_present(image: Path | bytes) -> Any:
    """Opens the image, or returns its path if the file is missing. Most verifiers never look at the pixels."""
    if isinstance(image, bytes) or image.is_file():
        return open_image(image)
    return image


def _frames(images: Sequence[Any], normalised: bool) -> list[Frame]:
    """Returns how the completions' coordinates relate to each image."""
    sizes = [getattr(image, "size", _UNKNOWN_SIZE) for image in images]
    if not normalised:
        return [Frame.of(size, size) for size in sizes]
    # Without an image, a frame of unknown size makes the task ask for one. No frame would mean pixels.
    return [Frame.of(size, None) for size in sizes or [_UNKNOWN_SIZE]]
