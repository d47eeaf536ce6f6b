"""Checks and conversions of labels that several tasks share."""

import reprlib
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from mmrl import Context, Frame, Group, Sample, UserError
from mmrl_rewards.literals import as_numbers, parse_literals


def label_as_written(sample: Sample) -> Any:
    if not sample.labelled:
        raise ValueError("`answer` is missing")
    return sample.answer


def label_of(sample: Sample) -> Any:
    """For tasks whose label is never text: a spreadsheet's cell holds a list, or null, as text."""
    label = label_as_written(sample)
    if isinstance(label, str) and label.strip().startswith(("[", "{", "(")):
        found = parse_literals(label)
        return found[0] if found and len(found) == 1 else label
    return None if label == "null" else label


def wrong_label(expected: str, found: Any) -> ValueError:
    return ValueError(f"`answer` should be {expected}, not {reprlib.repr(found)}")


def as_box(value: Any) -> tuple[float, ...]:
    box = as_numbers(value)
    if box is None or len(box) != 4:
        raise ValueError(f"a box is four numbers, [x1, y1, x2, y2], not {reprlib.repr(value)}")
    if box[2] < box[0] or box[3] < box[1]:
        raise ValueError(f"the box {value} ends before it starts; if it is [x, y, width, height], add x and y")
    return box


def check_inside(places: Sequence[Sequence[float]], context: Context, image: int = 0) -> None:
    """Boxes and points must be in the image's pixels. Does nothing until the image has been opened."""
    if not context.frames or not places:
        return
    width, height = frame_of(context, image).size
    largest = max(value for place in places for value in place)
    if largest <= 1 and min(width, height) > 16:
        raise ValueError(f"{list(places[0])} looks normalised; labels are in pixels of the {width} x {height} image")
    for place in places:
        # Labelling tools let a box overshoot the edge a little.
        if not all(
            -2 - 0.02 * side <= value <= 1.02 * side + 2
            for value, side in zip(place, (width, height) * 2, strict=False)
        ):
            hint = (
                "; if it runs from 0 to 1000, convert it to pixels" if 0 < largest <= 1000 and min(place) >= 0 else ""
            )
            raise ValueError(f"{list(place)} lies outside the {width} x {height} image{hint}")


def frame_of(context: Context, image: int = 0) -> Frame:
    """A row that is only being scored may come without its images."""
    return context.frames[min(image, len(context.frames) - 1)] if context.frames else Frame()


def true_place(coordinates: Sequence[float], frame: Frame, context: Context) -> tuple[float, ...]:
    """A reward compares in the model's frame, where 1 can be reached. Evaluation compares in the original's."""
    return tuple(frame.label(coordinates) if context.training else coordinates)


def predicted_place(coordinates: Sequence[float], frame: Frame, context: Context) -> tuple[float, ...]:
    return tuple(coordinates if context.training else frame.to_original(coordinates))


def units(context: Context) -> str:
    if not context.frames:
        raise UserError("this task needs the row's `images`")
    return "from 0 to 1000" if context.frames[0].normalised else "in pixels"


def part_means(groups: Sequence[Group], *names: str) -> dict[str, float]:
    """A completion without an answer has no parts, and counts as 0."""
    completions = [completion for group in groups for completion in group.completions]
    return {name: fmean(each.parts.get(name, 0.0) for each in completions) for name in names}
