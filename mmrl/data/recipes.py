"""Runs a recipe, and accounts for every row that it does not deliver."""

import gc
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from mmrl.config.data import RecipeConfig
from mmrl.core.console import notice
from mmrl.core.errors import UserError
from mmrl.core.registry import RECIPES
from mmrl.core.sample import LeftOut, Sample


def run_recipe(recipe: RecipeConfig, name: str) -> Iterator[Sample | UserError]:
    """Yields the recipe's samples, and then tells the user what it left out. `name` is the source's.

    A UserError that the recipe yields stands for one bad row, and is passed on. One that it raises ends the source.
    """
    settings = recipe.model_extra or {}
    left_out: Counter[str] = Counter()
    number = 0
    # A large annotation file is millions of live objects, which the garbage collector would walk again and again.
    thresholds = gc.get_threshold()
    gc.set_threshold(100_000, 50, 1000)
    try:
        for item in RECIPES.get(recipe.name)(**settings):
            if isinstance(item, LeftOut):
                left_out[item.reason] += item.count
                continue
            number += 1
            if isinstance(item, Sample):
                yield item if item.origin else replace(item, origin=f"{name}, row {number}")
            elif isinstance(item, UserError):
                yield item
            else:
                raise UserError(f"it should yield mmrl.Sample objects, not {type(item).__name__}")
    except (ValueError, OSError) as error:
        raise UserError(f"recipe {recipe.name}: {error}") from None
    finally:
        gc.set_threshold(*thresholds)
    for reason, count in left_out.items():
        if count > 0:
            notice(f"{name}: left out {count:,} {reason}.")
