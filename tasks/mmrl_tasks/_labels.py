"""Checks and conversions of labels that several tasks share."""

import reprlib
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from mmrl import Context, Frame, Group, Sample, UserError
from mmrl_rewards.literals import as_numbers


def label_of(sample: Sample) -> Any:
    if not sample.labelled:
        raise ValueError("`answer` is missing")
    return sample.answer


def wrong_label(expected: str, found: Any) -> ValueError:
    return ValueError(f"`answer` should be {expected}, not {reprlib.repr(found)}")


def as_box(value: Any) -> tuple[float, ...]:
    box = as_numbers(value)
    if box is None or len(box) != 4:
        raise ValueError(f"a box is four numbers, [x1, y1, x2, y2], not {reprlib.repr(value)}")
    if box[2] < box[0] or box[3] < box[1]:
        raise ValueError(f"the box {value} ends before it starts; if it is [x, y, width, height], add x and y")
    return box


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
