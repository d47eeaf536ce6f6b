"""Labelled scenes of coloured shapes."""

from collections.abc import Iterator
from dataclasses import replace
from random import Random
from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from mmrl import Sample
from mmrl_recipes._scenes import COLOURS, KINDS, WHITE, Shape, on_grid, paint, png, scatter


def shapes(
    task: Literal["counting", "grounding", "detection", "vqa"] = "counting",
    count: PositiveInt = 256,
    seed: int = 0,
    size: Annotated[int, Field(ge=32, le=4096)] = 256,
    min_objects: Annotated[int, Field(ge=1)] = 1,
    max_objects: Annotated[int, Field(le=10)] = 5,
    images: Annotated[int, Field(ge=1, le=8)] = 1,
    absent: Annotated[float, Field(ge=0, le=1)] = 0.0,
    points: bool = False,
    blank: bool = False,
    grid: Annotated[int, Field(ge=2, le=8)] | None = None,
) -> Iterator[Sample]:
    """Every number of objects is equally frequent. `blank` keeps the labels and paints nothing, as a control.
    With `grid`, each shape fills one of grid x grid cells, which makes boxes far easier to learn. The ground is
    then tinted at random, since so few arrangements would give the same pictures again and again.

    For grounding, `images` spreads the objects over several images and `absent` is the share of phrases that fit
    nothing. For counting, `points` adds each object's centre to the label.
    """
    if min_objects > max_objects:
        raise ValueError(f"min_objects cannot be above max_objects ({max_objects})")
    if (task != "grounding" and (images > 1 or absent)) or (task != "counting" and points):
        raise ValueError("`images` and `absent` are for grounding, and `points` is for counting")
    for number in range(count):
        rng = Random(f"shapes {seed} {number}")
        objects = min_objects + number % (max_objects - min_objects + 1)
        scene = on_grid(rng, objects, size, grid) if grid else scatter(rng, objects, size)
        homes = [rng.randrange(images) for _ in scene]
        shown = [[] if blank else [s for s, home in zip(scene, homes, strict=True) if home == n] for n in range(images)]
        if task == "grounding":
            problem = _absent(scene, rng) if rng.random() < absent else _grounding(scene[0], homes[0], images)
        else:
            problem = _counting(scene, points) if task == "counting" else _PROBLEMS[task](scene, rng)
        ground = tuple(rng.randint(232, 255) for _ in WHITE) if grid else WHITE
        pictures = [png(paint(each, size, ground)) for each in shown]
        yield replace(problem, id=f"{seed}-{number}", task=task, images=pictures)


def _counting(scene: list[Shape], points: bool) -> Sample:
    centres = [[(box[0] + box[2]) / 2, (box[1] + box[3]) / 2] for box in (shape.box for shape in scene)]
    answer = {"count": len(scene), "points": centres} if points else len(scene)
    return Sample(question="How many shapes are in the image?", answer=answer)


def _grounding(shape: Shape, home: int, images: int) -> Sample:
    answer = {"image": home, "box": list(shape.box)} if images > 1 else list(shape.box)
    return Sample(question=f"the {shape.name}", answer=answer)


def _absent(scene: list[Shape], rng: Random) -> Sample:
    names = {f"{colour} {kind}" for colour in COLOURS for kind in KINDS} - {shape.name for shape in scene}
    return Sample(question=f"the {rng.choice(sorted(names))}", answer=None)


def _detection(scene: list[Shape], rng: Random) -> Sample:
    objects = [{"label": shape.kind, "box": list(shape.box)} for shape in sorted(scene, key=lambda shape: shape.box)]
    return Sample(question="Detect every circle, square and triangle.", answer=objects)


def _vqa(scene: list[Shape], rng: Random) -> Sample:
    """Questions of four kinds: choice, yes or no, number and short text."""
    leftmost, kind = min(scene, key=lambda shape: shape.box), rng.choice(KINDS)
    asked = scene[0].name if rng.random() < 0.5 else _absent(scene, rng).question.removeprefix("the ")
    present = any(shape.name == asked for shape in scene)
    questions = [
        Sample(question="What is the leftmost shape?", choices=KINDS, answer="ABC"[KINDS.index(leftmost.kind)]),
        Sample(question=f"Is there any {asked}?", answer="yes" if present else "no"),
        Sample(question=f"How many {kind}s are there?", answer=sum(shape.kind == kind for shape in scene)),
        Sample(question="What colour is the leftmost shape?", answer=leftmost.colour),
    ]
    return rng.choice(questions)


_PROBLEMS = {"detection": _detection, "vqa": _vqa}
