"""Labelled scenes of coloured shapes."""

from collections.abc import Iterator
from random import Random
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt

from mmrl import Sample
from mmrl_recipes._scenes import Shape, paint, png, scatter


def shapes(
    task: Literal["counting", "grounding"] = "counting",
    count: PositiveInt = 256,
    seed: int = 0,
    size: Annotated[int, Field(ge=32, le=4096)] = 256,
    min_objects: Annotated[int, Field(ge=1)] = 1,
    max_objects: Annotated[int, Field(le=10)] = 5,
    blank: bool = False,
) -> Iterator[Sample]:
    """Every number of objects is equally frequent. `blank` keeps the labels and paints nothing, as a control."""
    if min_objects > max_objects:
        raise ValueError(f"min_objects cannot be above max_objects ({max_objects})")
    for number in range(count):
        rng = Random(f"shapes {seed} {number}")
        scene = scatter(rng, min_objects + number % (max_objects - min_objects + 1), size)
        question, answer = _PROBLEMS[task](scene)
        image = png(paint([] if blank else scene, size))
        yield Sample(id=f"{seed}-{number}", task=task, images=[image], question=question, answer=answer)


def _counting(scene: list[Shape]) -> tuple[str, Any]:
    return "How many shapes are in the image?", len(scene)


def _grounding(scene: list[Shape]) -> tuple[str, Any]:
    return f"the {scene[0].name}", list(scene[0].box)


_PROBLEMS = {"counting": _counting, "grounding": _grounding}
