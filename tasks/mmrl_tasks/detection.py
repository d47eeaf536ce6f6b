"""Find every object of these classes."""

from statistics import fmean
from typing import Any, Literal

from PIL.Image import Image
from pydantic import NonNegativeFloat

from mmrl import Context, Group, Message, Sample, Score, Task
from mmrl_rewards import Detections, Region, parse_boxes
from mmrl_rewards.coco import TrueObject, coco_metrics
from mmrl_rewards.geometry import has_area
from mmrl_rewards.literals import as_number
from mmrl_rewards.regions import write_boxes
from mmrl_tasks._drawing import draw_regions
from mmrl_tasks._labels import as_box, check_inside, frame_of, label_of, predicted_place, true_place, units, wrong_label
from mmrl_tasks._overlap import OverlapOptions, current_threshold

_LEVELS = 0.5, 0.75, 0.95, 0.99


class Detection(Task):
    class Options(OverlapOptions):
        reward: Literal["f1", "miss", "map"] = "f1"
        miss_penalty: NonNegativeFloat = 0.5

    def check(self, sample: Sample, context: Context) -> None:
        if len(sample.images) > 1:
            raise ValueError("detection takes one image to a row")
        check_inside([box for box, _ in _labelled_boxes(sample)], context)

    def prompt(self, sample: Sample, context: Context) -> str | list[Message]:
        return super().prompt(sample, context) or "Detect all objects."

    def instruction(self, sample: Sample, context: Context) -> str:
        form = '[{"bbox_2d": [x1, y1, x2, y2], "label": "name"}, ...]'
        return f"Answer with {form}, {units(context)}. If there are none, answer []."

    def target(self, sample: Sample, context: Context) -> str:
        regions = (each.region for each in _objects(sample) if not each.crowd)
        label = frame_of(context).label
        return write_boxes(dict.fromkeys(Region(tuple(label(each.coordinates)), each.label) for each in regions))

    def verify(self, answer: str, sample: Sample, context: Context) -> Score:
        if (found := _predictions(answer, context)) is None:
            return Score(0.0, dict.fromkeys(_parts(Detections([], [])), 0.0), parsed=False)
        frame, options = frame_of(context), context.options
        true: dict[bool, list[Region]] = {False: [], True: []}
        for box, each in _labelled_boxes(sample):
            true[bool(each.get("crowd"))].append(Region(true_place(box, frame, context), each["label"]))
        detections, threshold = Detections(found, true[False], true[True]), current_threshold(context)
        if options.reward == "map":
            accuracy = detections.mean_average_precision(threshold)
        else:
            matching = detections.match(threshold)
            accuracy = matching.f1() if options.reward == "f1" else matching.with_miss_penalty(options.miss_penalty)
        return Score(accuracy, _parts(detections), parsed=not found or any(has_area(box.coordinates) for box in found))

    def metrics(self, groups: list[Group]) -> dict[str, float]:
        images = []
        # COCO breaks ties in confidence by image id, so the order of the rows must not.
        for group in sorted(groups, key=lambda group: (len(group.sample.id), group.sample.id)):
            original = Context(group.context.options, training=False, frames=group.context.frames)
            for completion in group.completions:
                images.append((_predictions(completion.answer or "", original) or [], _objects(group.sample)))
        return coco_metrics(images)

    def draw(self, sample: Sample, answer: str, context: Context) -> Image | None:
        true = [
            Region(box, each["label"] + " (crowd)" * bool(each.get("crowd"))) for box, each in _labelled_boxes(sample)
        ]
        return draw_regions(sample, context, true, parse_boxes(answer))


def _predictions(answer: str, context: Context) -> list[Region] | None:
    found, frame = parse_boxes(answer), frame_of(context)
    if found is None or context.training:
        return found
    return [each._replace(coordinates=predicted_place(each.coordinates, frame, context)) for each in found]


def _parts(detections: Detections) -> dict[str, float]:
    matching = detections.match()
    parts = {"iou": fmean(matching.overlaps) if matching.overlaps else matching.f1(), "class": detections.class_f1()}
    for level in _LEVELS:
        parts[f"precision@{level}"], parts[f"recall@{level}"] = matching.precision_and_recall(level)
    return parts


def _labelled_boxes(sample: Sample) -> list[tuple[tuple[float, ...], dict[str, Any]]]:
    label = label_of(sample)
    boxes = []
    for each in label if isinstance(label, list) else [] if label is None else [None]:
        if type(each) is not dict or type(each.get("label")) is not str or each.get("crowd") not in (None, False, True):
            raise wrong_label('a list of {"label": "dog", "box": [x1, y1, x2, y2]}', label)
        boxes.append((as_box(each.get("box")), each))
    return boxes


def _objects(sample: Sample) -> list[TrueObject]:
    return [
        TrueObject(Region(box, each["label"]), bool(each.get("crowd")), as_number(each.get("area")))
        for box, each in _labelled_boxes(sample)
    ]
