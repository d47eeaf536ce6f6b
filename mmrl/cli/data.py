"""`mmrl data`: writes a recipe's rows to a file."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mmrl.config.loading import apply_override, check_tasks, resolve_recipe
from mmrl.config.schema import RecipeConfig
from mmrl.config.validation import anchored
from mmrl.data.holdout import held_out
from mmrl.data.recipes import run_recipe
from mmrl.data.spool import Spool
from mmrl.data.writing import check_destination, write_samples
from mmrl.errors import UserError
from mmrl.reporting.console import notice
from mmrl.sample import Sample


def write_recipe(
    name: str, settings: Sequence[str], output: Path, holdout: float, seed: int, plugins: Sequence[str], force: bool
) -> None:
    held_output = output.with_stem(f"{output.stem}_eval")
    for path in [output, held_output][: 1 + bool(holdout)]:
        check_destination(path, force)
    check_tasks([str(anchored(each)) if each.endswith(".py") else each for each in plugins], {})
    values: dict[str, Any] = {}
    for setting in settings:
        apply_override(values, setting)
    recipe = resolve_recipe(RecipeConfig.model_validate(values | {"name": name}), name)
    samples, bad, missing = Spool[Sample](), 0, []
    for item in run_recipe(recipe, name):
        if isinstance(item, UserError):
            bad += 1
            notice(f"Skipping {item}")
            continue
        samples.append(item)
        media = [*item.images, *(video.source for video in item.videos)]
        missing += [each for each in media if isinstance(each, Path) and not os.path.isfile(each)][:1]
    if not len(samples):
        raise UserError(f"recipe {name} gave no usable rows, so nothing was written")
    held = held_out(samples, holdout, seed) if holdout else [False] * len(samples)
    for side, path in enumerate([output, held_output][: 1 + bool(holdout)]):
        count = write_samples((sample for sample, is_held in zip(samples, held, strict=True) if is_held == side), path)
        print(f"Wrote {count:,} rows to {path}.")
    if bad:
        notice(f"{bad:,} bad row(s) were skipped; each is listed above.")
    if missing:
        notice(f"{len(missing):,} row(s) name media that is not there, such as {missing[0]}.")
