"""`mmrl data`: writes a recipe's rows to a file."""

import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress
from operator import not_
from pathlib import Path
from typing import Any

from mmrl.config.data import RecipeConfig
from mmrl.config.loading import apply_override, check_tasks, resolve_recipe
from mmrl.config.schema import as_plugin
from mmrl.core.console import notice
from mmrl.core.errors import UserError
from mmrl.core.sample import Sample, media_of
from mmrl.data.holdout import held_out
from mmrl.data.recipes import run_recipe
from mmrl.data.spool import Spool
from mmrl.data.writing import check_destination, write_samples


def write_recipe(
    name: str, settings: Sequence[str], output: Path, holdout: float, seed: int, plugins: Sequence[str], force: bool
) -> None:
    check_destination(output, force)
    held_output = output.with_stem(f"{output.stem}_eval")
    if holdout:
        check_destination(held_output, force)
    elif held_output.exists():
        notice(f"Warning: {held_output} is from an earlier split, so {output} may now hold its rows too.")
    check_tasks(list(map(as_plugin, plugins)), {})
    values: dict[str, Any] = {}
    for setting in settings:
        apply_override(values, setting)
    recipe = resolve_recipe(RecipeConfig.model_validate(values | {"name": name}), name)
    samples = _usable(run_recipe(recipe, name), name)
    if not holdout:
        print(f"Wrote {write_samples(samples, output):,} rows to {output}.")
        return
    spool = Spool[Sample]()
    for sample in samples:
        spool.append(sample)
    held = held_out(spool, holdout, seed)
    for path, chosen in [(output, map(not_, held)), (held_output, held)]:
        print(f"Wrote {write_samples(compress(spool, chosen), path):,} rows to {path}.")


def _usable(items: Iterable[Sample | UserError], name: str) -> Iterator[Sample]:
    good, bad, missing = 0, 0, []
    for item in items:
        if isinstance(item, UserError):
            bad += 1
            notice(f"Skipping {item}")
            continue
        good += 1
        missing += [each for each in media_of(item) if isinstance(each, Path) and not os.path.isfile(each)][:1]
        yield item
    if not good:
        raise UserError(f"recipe {name} gave no usable rows, so nothing was written")
    if bad:
        notice(f"{bad:,} bad row(s) were skipped; each is listed above.")
    if missing:
        notice(f"{len(missing):,} row(s) name media that is not there, such as {missing[0]}.")
