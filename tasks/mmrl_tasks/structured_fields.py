"""The kinds of field that a structured answer can have, and the task that verifies each."""

import json
import re
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
from PIL.Image import Image
from pydantic import BaseModel, Field, NonNegativeFloat, model_validator

from mmrl import Context, Move, Sample, Score, Task
from mmrl_rewards import Region, match_items, normalise_name, parse_literals, rouge
from mmrl_tasks.common import (
    answer_as_label,
    answer_for_scoring,
    as_box,
    box_form,
    check_inside_image,
    coordinate_units,
    draw_regions,
    label_error,
    label_for_scoring,
    read_boxes,
    written_box,
)
from mmrl_tasks.counting import Counting
from mmrl_tasks.detection import Detection
from mmrl_tasks.grounding import Grounding
from mmrl_tasks.gui_action import GuiAction
from mmrl_tasks.ocr import Ocr
from mmrl_tasks.temporal_grounding import TemporalGrounding
from mmrl_tasks.vqa import Vqa

_COMMA = re.compile(r"[,;\n]| and ")
_MOST_BOXES = 100


class _Sentence(Task):
    """A field that is scored by its ROUGE against the label."""

    def check(self, sample: Sample, context: Context) -> None:
        if not isinstance(sample.answer, str):
            raise label_error("a sentence", sample.answer)

    def move_label(self, sample: Sample, move: Move, context: Context) -> Sample | None:
        return None if move.kind == "crop" else sample

    def verify(self, answer: str, sample: Sample, context: Context) -> Score:
        return Score(rouge(answer, sample.answer))


class _Set(Task):
    """A field that lists names in any order. It is scored by F1, so a surplus name costs as much as a missing one."""

    class Options(Task.Options):
        correct_at: float = Field(default=1.0, gt=0, le=1)

    def check(self, sample: Sample, context: Context) -> None:
        if not isinstance(sample.answer, list) or not all(isinstance(name, str) for name in sample.answer):
            raise label_error("a list of names", sample.answer)

    def instruction(self, sample: Sample, context: Context) -> str:
        return "Answer with a list of names, or with [] if there are none."

    def parse(self, answer: str, sample: Sample, context: Context) -> list[str]:
        values = parse_literals(answer)
        names = values[0] if values and len(values) == 1 and isinstance(values[0], list) else _COMMA.split(answer)
        names = [str(name).strip().removesuffix(".") for name in names]
        return [name for name in names if not says_none(name)]

    def verify(self, answer: str, sample: Sample, context: Context) -> Score:
        names = [normalise_name(name) for name in self.parse(answer, sample, context)]
        true_names = [normalise_name(name) for name in sample.answer]
        return Score(match_items(names, true_names, lambda name, true_name: float(name == true_name)).f1())


class _Region(Task):
    """A field of boxes that together cover an area. It is scored by the IoU of their union with the label's."""

    def check(self, sample: Sample, context: Context) -> None:
        if not isinstance(sample.answer, list):
            raise label_error("a list of boxes", sample.answer)
        check_inside_image([as_box(box) for box in sample.answer], context)

    def move_label(self, sample: Sample, move: Move, context: Context) -> Sample | None:
        boxes = [move.coordinates(as_box(box)) for box in sample.answer]
        return None if move.kind == "crop" else replace(sample, answer=boxes)

    def instruction(self, sample: Sample, context: Context) -> str:
        return f"Answer with a list of boxes, each as {box_form(context)} {coordinate_units(context)}."

    def target(self, sample: Sample, context: Context) -> str:
        return json.dumps([written_box(as_box(box), context) for box in sample.answer])

    def parse(self, answer: str, sample: Sample, context: Context) -> list[list[float]]:
        regions = read_boxes(answer, context)
        if regions is None:
            raise ValueError("the answer is not a list of boxes")
        return [answer_as_label(region.coordinates, context) for region in regions]

    def verify(self, answer: str, sample: Sample, context: Context) -> Score:
        regions = read_boxes(answer, context)
        if regions is None or len(regions) > _MOST_BOXES:
            return Score(0.0, parsed=False)
        boxes = [answer_for_scoring(region.coordinates, context) for region in regions]
        return Score(_union_iou(boxes, [label_for_scoring(as_box(box), context) for box in sample.answer]))

    def draw(self, sample: Sample, answer: str, context: Context) -> Image | None:
        true = [Region(as_box(box)) for box in sample.answer]
        return draw_regions(sample, context, true, read_boxes(answer, context))


VERIFIERS: dict[str, type[Task]] = {
    "text": Ocr,
    "answer": Vqa,
    "sentence": _Sentence,
    "set": _Set,
    "count": Counting,
    "box": Grounding,
    "region": _Region,
    "objects": Detection,
    "action": GuiAction,
    "span": TemporalGrounding,
}


class AnswerField(BaseModel, extra="forbid"):
    """Describes one field. Its kind alone may stand for it."""

    kind: Literal["text", "answer", "sentence", "set", "count", "box", "region", "objects", "action", "span"] = "text"
    weight: NonNegativeFloat = 1.0
    when: str | None = None  # another field, which must be right for this one to earn anything
    description: str = ""  # tells the model what the field is
    choices: tuple[str, ...] = ()  # for the kind `answer`
    options: dict[str, Any] = {}  # of the task that verifies this kind

    @model_validator(mode="before")
    @classmethod
    def _allow_a_bare_kind(cls, values: Any) -> Any:
        return {"kind": values} if isinstance(values, str) else values or {}

    @model_validator(mode="after")
    def _check_options(self) -> Self:
        unused = sorted(self.options.keys() & (Task.Options.model_fields.keys() - {"correct_at"}))
        if unused:
            raise ValueError(f"`{unused[0]}` has no effect on one field; set it on the task")
        if getattr(self.checked_options, "kind", None) == "judge":
            raise ValueError("a field cannot be judged; list `judge` under the task's `rewards`")
        return self

    @cached_property
    def checked_options(self) -> Any:
        return VERIFIERS[self.kind].Options(**self.options)


def says_none(text: str) -> bool:
    return text.strip().lower() in ("", "null", "none")


def _union_iou(first: list[tuple[float, ...]], second: list[tuple[float, ...]]) -> float:
    """Cuts the plane at every edge, so that each cell lies wholly inside a box or wholly outside it."""
    if not first or not second:
        return float(not first and not second)
    xs = np.unique([box[0::2] for box in first + second])
    ys = np.unique([box[1::2] for box in first + second])
    areas = np.outer(np.diff(ys), np.diff(xs))
    covered = np.zeros((2, *areas.shape), dtype=bool)
    for side, boxes in enumerate([first, second]):
        for box in boxes:
            left, right = np.searchsorted(xs, box[0::2])
            top, bottom = np.searchsorted(ys, box[1::2])
            covered[side, top:bottom, left:right] = True
    union = areas[covered.any(axis=0)].sum()
    return float(min(1.0, areas[covered.all(axis=0)].sum() / union)) if union else 0.0
