"""Where is the object that this phrase describes?"""

import json
from typing import Literal, NamedTuple

from PIL.Image import Image

from mmrl import Context, Group, Sample, Score, Task
from mmrl_rewards import Region, box_iou, parse_boxes, parse_points
from mmrl_rewards.geometry import above, centre, contains, has_area
from mmrl_rewards.literals import as_number
from mmrl_tasks._drawing import draw_regions
from mmrl_tasks._labels import (
    as_box,
    check_inside,
    frame_of,
    label_of,
    part_means,
    predicted_place,
    true_place,
    units,
    wrong_label,
)
from mmrl_tasks._overlap import OverlapOptions, current_threshold, overlap_parts

_LEVELS = 0.5, 0.75, 0.9, 0.95, 0.99


class _Label(NamedTuple):
    box: tuple[float, ...]
    image: int


class Grounding(Task):
    class Options(OverlapOptions):
        prompts: tuple[str, ...] = ("Locate: {question}",)
        output: Literal["box", "point"] = "box"
        allow_absent: bool = True  # whether the prompt offers "null"

    def check(self, sample: Sample, context: Context) -> None:
        if label := _label(sample):
            check_inside([label.box], context, label.image)
        elif not context.options.allow_absent:
            raise ValueError("`answer` is null, but the option allow_absent is off")

    def instruction(self, sample: Sample, context: Context) -> str:
        key, form = ("bbox_2d", "[x1, y1, x2, y2]") if context.options.output == "box" else ("point_2d", "[x, y]")
        if len(sample.images) > 1:
            form = f'{{"image": i, "{key}": {form}}}, with images counted from 0 and coordinates'
        what = "its box" if context.options.output == "box" else "a point on it"
        absent = " If there is none, answer null." if context.options.allow_absent else ""
        return f"Answer with {what} as {form} {units(context)}.{absent}"

    def target(self, sample: Sample, context: Context) -> str:
        if (label := _label(sample)) is None:
            return "null"
        box = frame_of(context, label.image).label(label.box)
        key, place = ("bbox_2d", box) if context.options.output == "box" else ("point_2d", centre(box))
        return json.dumps({"image": label.image, key: place} if len(sample.images) > 1 or label.image else place)

    def verify(self, answer: str, sample: Sample, context: Context) -> Score:
        by_box, label = context.options.output == "box", _label(sample)
        found = parse_boxes(answer) if by_box else parse_points(answer)
        if found and by_box and not has_area(found[0].coordinates):
            found = None  # a format reward for "7 7 7 7" is one that a weak model settles for
        if found is None or len(found) > 1:
            overlap = 0.0
        elif not found or label is None:
            overlap = float(not found and label is None)
        elif found[0].image != label.image and (found[0].image is not None or label.image or len(sample.images) > 1):
            overlap = 0.0
        else:
            frame = frame_of(context, label.image)
            place, box = predicted_place(found[0].coordinates, frame, context), true_place(label.box, frame, context)
            overlap = box_iou(place, box) if by_box else float(contains(box, place))
        parts = overlap_parts(overlap, "acc", _LEVELS) if by_box else {}
        return Score(above(overlap, current_threshold(context)), parts, parsed=found is not None and len(found) < 2)

    def metrics(self, groups: list[Group]) -> dict[str, float]:
        by_box = [group for group in groups if group.context.options.output == "box"]
        return part_means(by_box, "iou", "acc@0.5", "acc@0.75", "acc@0.9") if by_box else {}

    def draw(self, sample: Sample, answer: str, context: Context) -> Image | None:
        label = _label(sample)
        found = parse_boxes(answer) if context.options.output == "box" else parse_points(answer)
        return draw_regions(sample, context, [Region(label.box)] if label else [], found, label.image if label else 0)


def _label(sample: Sample) -> _Label | None:
    label = label_of(sample)
    if label is None:
        return None
    if not isinstance(label, dict):
        if len(sample.images) > 1:
            raise wrong_label('{"image": i, "box": [...]} in a row with several images', label)
        return _Label(as_box(label), 0)
    image = as_number(label.get("image", 0 if len(sample.images) < 2 else None))
    if image is None or not image.is_integer() or not 0 <= image < (len(sample.images) or image + 1):
        raise wrong_label('{"image": i, "box": [...]}, where i counts the row\'s images from 0', label)
    return _Label(as_box(label.get("box")), int(image))
