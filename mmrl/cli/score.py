"""`mmrl score`: rewards for given completions, with no model."""

import json
import sys
from collections.abc import Iterator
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

_ROWS_AT_ONCE = 64  # asynchronous verifiers overlap within these


def print_scores(file: Path, normalised: bool, config: str | None, progress: float) -> int:
    """Returns the exit status: 1 if a verifier failed on any row."""
    results, failed = sys.stdout, False
    with redirect_stdout(sys.stderr):  # whatever a plugin prints must not spoil the result
        tasks, sources = _settings(config) if config else ({}, [])
        router = Router(tasks)
        scorer, groups = (
            Scorer(router.tasks, stop_on_errors=False),
            _groups(file, router, sources, normalised, progress),
        )
        while batch := list(islice(groups, _ROWS_AT_ONCE)):
            scorer.score(batch, [None] * len(batch))
            for group in batch:
                (each,) = group.completions
                line = {"id": group.sample.id, "reward": each.reward, "accuracy": each.accuracy, "format": each.format}
                print(
                    json.dumps(line | {"parts": each.parts} | ({"error": each.error} if each.error else {})),
                    file=results,
                )
                failed |= bool(each.error)
    return int(failed)


def _settings(name: str) -> tuple[dict[str, dict[str, Any]], list[SourceConfig]]:
    """The last stage's come first. Scoring needs no model and no data, so the config may leave them out."""
    values, _ = read_values(name)
    data = values.get("data") or {}
    values["data"] = {"train": "none"} | data if isinstance(data, dict) else data
    with located(name):
        config = validate(Config, {"model": {"name": "none"}} | values)
        stages = [stage.config for stage in reversed(stages_of(config))]
        check_tasks(config.plugins, stages[0].tasks)
    return stages[0].tasks, [source for each in stages for source in (*each.data.train, *each.data.eval)]


def _groups(
    file: Path, router: Router, sources: list[SourceConfig], normalised: bool, progress: float
) -> Iterator[Group]:
    folder = file.parent
    named = {source.name: source for source in reversed(sources)}
    own = next((source for source in sources if source.path and source.path.resolve() == file.resolve()), None)
    for number, row in enumerate(read_rows(file, ALIASES)):
        with located(row.place):
            sample = row_to_sample(row, folder, row.place)
            if sample.completion is None:
                raise UserError("the row has no `completion` to score")
            source = named.get(sample.source, own)
            task = sample.task or (source and source.task) or ""
            images = [open_image(each) if _exists(each) else each for each in sample.images]
            sample = replace(
                sample, id=sample.id or str(number), source=sample.source or file.stem, task=task, images=images
            )
            problem = router.route(sample, source.task_options if source else {})
        sizes = [getattr(image, "size", (0, 0)) for image in images] or [(0, 0)] * normalised
        frames = [Frame.of(size, None if normalised else size) for size in sizes]
        yield Group(
            problem.sample, Context(problem.options, progress, True, frames), [Completion(str(sample.completion))]
        )


def _exists(image: Path | bytes) -> bool:
    """Most verifiers never look at the pixels, so a missing image is a mistake only where its size is needed."""
    return isinstance(image, bytes) or image.is_file()
