"""Images with labelled boxes, whatever file they came from, and the three tasks that can be made of them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from random import Random
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from mmrl import LeftOut, Sample, UserError
from mmrl_recipes._headers import stored_shape

BoxTask = Literal["detection", "grounding", "counting"]
LabelsOn = Literal["auto", "upright", "stored"]
Share = Annotated[float, Field(ge=0, le=1)]
Item = Sample | LeftOut | UserError
_MOST_CLASSES_NAMED = 80


class Thing(NamedTuple):
    label: str
    box: tuple[float, ...]  # x1, y1, x2, y2
    crowd: bool = False
    area: float | None = None


@dataclass(frozen=True)
class Scene:
    id: str
    image: Path
    things: list[Thing]
    origin: str


def numbers(values: Any, count: int) -> tuple[float, ...]:
    try:
        found = tuple(map(float, values))
    except (TypeError, ValueError, OverflowError):
        found = ()
    if len(found) != count or not sum(map(abs, found)) < 1e15:
        raise UserError(f"expected {count} numbers, not {str(values)[:80]}")
    return found


def upright(scene: Scene, declared: tuple[float, ...], labels_on: LabelsOn) -> Scene:
    """Some tools label a photo as it is stored, and others as it is shown. `declared` is the size in the label file."""
    if not scene.image.is_file():
        return scene  # reported when the row is used
    stored, orientation = stored_shape(scene.image)
    shown = stored[::-1] if orientation > 4 else stored
    if all(declared) and declared not in (stored, shown):
        sizes = " x ".join(f"{side:g}" for side in declared), " x ".join(map(str, shown))
        raise UserError(
            f"the labels are for a {sizes[0]} image, but {scene.image} is {sizes[1]}; scale one to the other"
        )
    if orientation == 1 or not scene.things:
        return scene
    if labels_on == "auto":
        if stored == shown or not all(declared):
            raise UserError(
                f"{scene.image} has EXIF orientation {orientation}, and its size does not tell whether the boxes were "
                "drawn before or after turning it; set labels_on to stored or upright"
            )
        labels_on = "stored" if declared == stored else "upright"
    return scene if labels_on == "upright" else turned(scene, stored, orientation)


def turned(scene: Scene, stored: tuple[int, int], orientation: int) -> Scene:
    def turn(box: tuple[float, ...]) -> tuple[float, ...]:
        left, top, right, bottom = box
        if orientation in (2, 3, 7, 8):
            left, right = stored[0] - right, stored[0] - left
        if orientation in (3, 4, 6, 7):
            top, bottom = stored[1] - bottom, stored[1] - top
        return (top, left, bottom, right) if orientation > 4 else (left, top, right, bottom)

    return replace(scene, things=[thing._replace(box=turn(thing.box)) for thing in scene.things])


def box_samples(
    scenes: Iterable[Scene | LeftOut | UserError],
    task: BoxTask,
    known: Sequence[str],
    classes: Sequence[str] | None,
    absent: float,
    points: bool,
) -> Iterator[Item]:
    """`absent` is the chance of a question about a class that the image lacks. An empty image always gets one."""
    if unknown := sorted(set(classes or []) - set(known)):
        raise UserError(f"classes: there is no {unknown[0]!r}; choose from {', '.join(known)}")
    names = list(classes or known)
    wanted = set(names)
    for scene in scenes:
        if not isinstance(scene, Scene):
            yield scene
            continue
        present = defaultdict(list)
        for thing in scene.things:
            if thing.label in wanted:
                present[thing.label].append(thing)
        if others := len(scene.things) - sum(map(len, present.values())):
            yield LeftOut("boxes of other classes", others)
        if task == "detection" and len(names) <= _MOST_CLASSES_NAMED:
            yield _detection(scene, present, names)
            continue
        rng, blank = Random(scene.id), Sample(task=task, images=[scene.image], origin=scene.origin)
        lacking = [name for name in names if name not in present]
        if task == "detection":
            decoys = rng.sample(lacking, max(0, _MOST_CLASSES_NAMED - len(present)))
            yield _detection(scene, present, sorted([*present, *decoys]))
            continue
        if lacking and (not present or rng.random() < absent):
            present[rng.choice(lacking)] = []
        for name, things in present.items():
            sample = replace(blank, id=f"{scene.id}-{name}")
            yield _grounding(sample, name, things) if task == "grounding" else _counting(sample, name, things, points)


def _detection(scene: Scene, present: dict[str, list[Thing]], names: list[str]) -> Sample:
    answer = []
    for thing in (thing for things in present.values() for thing in things):
        more: dict[str, Any] = {"crowd": True} if thing.crowd else {}
        answer.append(
            {"label": thing.label, "box": tidy(thing.box)} | more | ({"area": thing.area} if thing.area else {})
        )
    question = f"Detect all objects of these classes: {', '.join(names)}."
    return Sample(
        id=scene.id, task="detection", images=[scene.image], question=question, answer=answer, origin=scene.origin
    )


def _grounding(sample: Sample, name: str, things: list[Thing]) -> Item:
    if len(things) > 1 or any(thing.crowd for thing in things):
        return LeftOut("boxes that their class's name does not single out", len(things))
    return replace(sample, question=f"the {name}", answer=tidy(things[0].box) if things else None)


def _counting(sample: Sample, name: str, things: list[Thing], points: bool) -> Item:
    if any(thing.crowd for thing in things):
        return LeftOut(
            "boxes of classes that cannot be counted in their image, for a crowd or a difficult object", len(things)
        )
    centres = [tidy([(box[0] + box[2]) / 2, (box[1] + box[3]) / 2]) for box in (thing.box for thing in things)]
    answer = {"count": len(things), "points": centres} if points else len(things)
    return replace(sample, question=f'How many objects of the class "{name}" are in the image?', answer=answer)


def tidy(values: Iterable[float]) -> list[float]:
    """To two decimals, with whole numbers written as such."""
    return [n / 100 if n % 100 else n // 100 for n in [round(100 * value) for value in values]]
