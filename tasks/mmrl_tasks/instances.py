"""Find objects as rotated boxes, as polygons or by their keypoints."""

import json
from dataclasses import replace
from typing import Any, Literal, Self

import numpy as np
from PIL import Image, ImageDraw
from pydantic import PositiveFloat, model_validator

from mmrl import Context, Group, Message, Move, Sample, Score, Task
from mmrl_rewards import (
    apply_threshold,
    as_number,
    final_answer,
    match_items,
    parse_data,
)
from mmrl_tasks.common import (
    IouOptions,
    answer_as_label,
    as_box,
    check_inside_image,
    coordinate_units,
    current_iou_threshold,
    image_frame,
    label_error,
    mean_parts,
    read_label,
)
from mmrl_tasks.instance_ap import AnsweredImage, average_precision
from mmrl_tasks.instance_shapes import (
    COCO_SIGMAS,
    MOST_OBJECTS,
    Crowd,
    Instance,
    as_written,
    centre,
    mapped,
    moved_instance,
    outlines,
    points_of,
    read_instance,
    share_inside,
    similarity,
)

_LABEL_FORMS = {
    "rotated_box": '"rotated_box": [x1, y1, x2, y2, degrees]',
    "polygon": '"polygon": [[x, y], ...]',
    "keypoints": '"keypoints": [[x, y], ...]',
}


class Instances(Task):
    """Works as detection does, or with `find: one` as grounding does, for shapes other than upright boxes."""

    class Options(IouOptions):
        output: Literal["rotated_box", "polygon", "keypoints"] = "polygon"
        find: Literal["all", "one"] = "all"
        keypoints: tuple[str, ...] = tuple(COCO_SIGMAS)  # their names, in the order in which they are written
        sigmas: tuple[PositiveFloat, ...] | None = None  # by default COCO's for its own names, and else 0.05

        @model_validator(mode="after")
        def _require_a_sigma_for_each(self) -> Self:
            if not self.keypoints or (self.sigmas and len(self.sigmas) != len(self.keypoints)):
                raise ValueError("`keypoints` needs at least one name, and `sigmas` a number for each")
            return self

    def check(self, sample: Sample, context: Context) -> None:
        if len(sample.images) > 1:
            raise ValueError("instances takes one image to a row")
        instances, _ = _label(sample, context)
        if context.options.output == "rotated_box":  # before it is turned, a box may reach outside the image
            points = [centre(instance.parts[0]) for instance in instances]
        else:
            points = [point for instance in instances for point in points_of(instance)]
        check_inside_image(points, context)

    def move_label(self, sample: Sample, move: Move, context: Context) -> Sample | None:
        """A flip would swap left keypoints with right ones."""
        options = context.options
        if not sample.labelled or move.kind == "crop" or (move.kind, options.output) == ("flip", "keypoints"):
            return None
        instances, crowds = _label(sample, context)
        moved = [moved_instance(instance, move, options.output) for instance in instances]
        moved_crowds = [{"label": name, "box": move.coordinates(box), "crowd": True} for name, box in crowds]
        answer = _as_answer(moved, context)
        return replace(sample, answer=answer + moved_crowds if moved_crowds else answer)

    def prompt(self, sample: Sample, context: Context) -> str | list[Message]:
        if context.options.find == "one" and sample.question and not context.options.prompts:
            return f"Locate: {sample.question}"
        return super().prompt(sample, context) or "Detect all objects."

    def instruction(self, sample: Sample, context: Context) -> str:
        options = context.options
        shape = _LABEL_FORMS[options.output]
        if options.find == "one":
            request = f"Answer with {{{shape}}}, {coordinate_units(context)}. If there is none, answer null."
        else:
            request = f'Answer with [{{{shape}, "label": "name"}}, ...], {coordinate_units(context)}, or with [].'
        if options.output == "rotated_box":
            return f"{request} The box is turned clockwise about its centre by that many degrees."
        if options.output == "keypoints":
            return f"{request} The keypoints are {', '.join(options.keypoints)}. Write null for one that is not shown."
        return request

    def target(self, sample: Sample, context: Context) -> str:
        instances, _ = _label(sample, context)
        # Two objects can round to one, and a copy would count as wrong.
        written = dict.fromkeys(as_written(instance._replace(area=None), context) for instance in instances)
        return json.dumps(_as_answer(list(written), context), ensure_ascii=False)

    def find_answer(self, reply: str, sample: Sample, context: Context) -> str | None:
        return final_answer(reply, parse_data)

    def parse(self, answer: str, sample: Sample, context: Context) -> Any:
        found = _read_answer(answer, context)
        if found is None or (found and not any(found)):
            raise ValueError(f"the answer gives no {context.options.output} that can be read")
        instances = list(dict.fromkeys(filter(None, found)))
        if context.options.output != "rotated_box":
            inside = [mapped(instance, lambda point: answer_as_label(point, context)) for instance in instances]
        else:
            inside = [mapped(instance, image_frame(context).to_original) for instance in instances]
        label = _as_answer(inside, context)
        self.check(replace(sample, answer=label), context)
        return label

    def verify(self, answer: str, sample: Sample, context: Context) -> Score:
        found = _in_original_pixels(answer, context)
        if found is None:
            return Score(0.0, {"recall@0.5": 0.0, "precision@0.5": 0.0}, parsed=False)
        true, crowds = _label(sample, context)
        if context.training:  # so that the target, which is rounded, scores 1
            true = [mapped(as_written(instance, context), image_frame(context).to_original) for instance in true]
        threshold = current_iou_threshold(context)

        def score(instance: Instance | None, true_instance: Instance) -> float:
            return apply_threshold(similarity(instance, true_instance, context), threshold)

        counted = [
            instance
            for instance in found
            if not any(share_inside(instance, crowd, context) >= 0.5 for crowd in crowds)
            or any(score(instance, true_instance) >= 0.5 for true_instance in true)
        ]
        matching = match_items(counted, true, score)
        precision, recall = matching.precision_and_recall(0.5)
        return Score(matching.f1(), {"recall@0.5": recall, "precision@0.5": precision}, parsed=None not in found)

    def metrics(self, groups: list[Group]) -> dict[str, float]:
        images = []
        # COCO breaks ties in confidence by image id, so the rows are sorted: their order must not matter.
        for group in sorted(groups, key=lambda group: (len(group.sample.id), group.sample.id)):
            instances, crowds = _label(group.sample, group.context)
            for completion in group.completions:
                answered = _in_original_pixels(completion.answer or "", group.context) or []
                images.append(AnsweredImage(list(filter(None, answered)), [*instances, *crowds], group.context))
        return mean_parts(groups, "recall@0.5", "precision@0.5") | average_precision(images)

    def draw(self, sample: Sample, answer: str, context: Context) -> Image.Image | None:
        if not sample.images:
            return None
        picture: Image.Image = sample.images[0].copy()
        pen = ImageDraw.Draw(picture)
        width = max(1, round(max(picture.size) / 160))
        true, _ = _label(sample, context)
        found = [instance for instance in _in_original_pixels(answer, context) or [] if instance]
        for instances, colour in (found, (230, 30, 30)), (true, (0, 210, 0)):
            for outline in [outline for instance in instances for outline in outlines(instance, context)]:
                # Pillow cannot draw to a point that is very far off.
                points = [tuple(np.clip(point, -1e4, 1e5).tolist()) for point in outline if point]
                if context.options.output != "keypoints":
                    pen.line([*points, points[0]], colour, width)
                    continue
                for point in points:
                    pen.circle(point, 1.5 * width, colour, "white")
        return picture


def _label(sample: Sample, context: Context) -> tuple[list[Instance], list[Crowd]]:
    """Returns the label's objects and its crowds. Raises ValueError if it is malformed."""
    options = context.options
    label = read_label(sample)
    shape = _LABEL_FORMS[options.output]
    expected = f"{{{shape}}} or null" if options.find == "one" else f'a list of {{"label": "name", {shape}}}'
    if options.output == "keypoints":
        expected += f", with {len(options.keypoints)} points or nulls"
    items = [] if label is None else [label] if options.find == "one" else label
    if not isinstance(items, list):
        raise label_error(expected, label)
    instances = []
    crowds = []
    for item in items:
        if isinstance(item, dict) and item.get("crowd") and options.find == "all":
            crowds.append(Crowd(str(item.get("label")), as_box(item.get("box"))))
            continue
        instance = read_instance(item, context)
        if instance is None or (options.find == "all" and "label" not in item):
            raise label_error(expected, item)
        area = as_number(item.get("area"))
        if area is not None and area < 0:
            raise ValueError(f"an object's `area` is in square pixels, so it cannot be {area:g}")
        instances.append(instance._replace(area=area))
    return instances, crowds


def _as_answer(instances: list[Instance], context: Context) -> Any:
    """Returns the objects in the one form that both a label and the model's answer have."""
    output = context.options.output
    items = []
    for instance in instances:
        parts = [[list(point) or None for point in part] for part in instance.parts]
        item: dict[str, Any] = {output: parts[0] if len(parts) == 1 else parts}
        if output == "rotated_box":
            item[output] = [*instance.parts[0][0], *instance.parts[0][1], instance.degrees]
        if context.options.find == "all":
            item["label"] = instance.name
        if instance.area:
            item["area"] = instance.area
        items.append(item)
    if context.options.find == "one":
        return items[0] if items else None
    return items


def _read_answer(answer: str, context: Context) -> list[Instance | None] | None:
    """Returns the objects in the model's units, with None for a malformed one, or None if it is no such answer."""
    wants_one = context.options.find == "one"
    if wants_one and answer.strip(" .`").lower() in ("null", "none"):
        return []
    data = parse_data(answer)
    if data is None:
        return None
    items = data if isinstance(data, list) else [data]
    if wants_one and items and not isinstance(items[0], dict):  # the shape without its key
        items = [{context.options.output: items}]
    if len(items) > (1 if wants_one else MOST_OBJECTS):
        return None
    return [read_instance(item, context) for item in items]


def _in_original_pixels(answer: str, context: Context) -> list[Instance | None] | None:
    found = _read_answer(answer, context)
    if found is None:
        return None
    return [instance and mapped(instance, image_frame(context).to_original) for instance in found]
