"""Checks and conversions of labels that several tasks share."""

import reprlib
from collections.abc import Sequence
from typing import Any

from mmrl import Context, Frame, Sample
from mmrl_rewards.literals import as_numbers


def label_of(sample: Sample) -> Any:
    if not sample.labelled:
        raise ValueError("`answer` is missing")
    return sample.answer


def as_box(value: Any) -> tuple[float, ...]:
    box = as_numbers(value)
    if box is None or len(box) != 4:
        raise ValueError(f"a box is four numbers, [x1, y1, x2, y2], not {reprlib.repr(value)}")
    if box[2] < box[0] or box[3] < box[1]:
        raise ValueError(f"the box {value} ends before it starts; if it is [x, y, width, height], add x and y")
    return box


def comparable(
    predicted: Sequence[Sequence[float]], true: Sequence[Sequence[float]], frame: Frame, context: Context
) -> tuple[Sequence[Sequence[float]], Sequence[Sequence[float]]]:
    """Both in one frame: the model's for a reward, so that 1 can be reached, and the original for evaluation."""
    if context.training:
        return predicted, [frame.label(each) for each in true]
    return [frame.to_original(each) for each in predicted], true


def units(context: Context) -> str:
    return "from 0 to 1000" if any(frame.normalised for frame in context.frames) else "in pixels"
