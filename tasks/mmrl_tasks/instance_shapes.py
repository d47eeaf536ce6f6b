"""An object as a rotated box, a polygon or keypoints: how it is read, moved and compared with another."""

from typing import Any, NamedTuple

import numpy as np

from mmrl import Context, Move
from mmrl_rewards import (
    as_numbers,
    keypoint_similarity,
    normalise_name,
    polygon_iou,
    rotated_corners,
)
from mmrl_tasks.common import (
    image_frame,
)

_Point = tuple[float, ...]
_Outline = tuple[_Point, ...]
# COCO's keypoints, each with how far apart its labellers placed it, as a share of the person's size.
_PAIRED_SIGMAS = {
    "eye": 0.025,
    "ear": 0.035,
    "shoulder": 0.079,
    "elbow": 0.072,
    "wrist": 0.062,
    "hip": 0.107,
    "knee": 0.087,
    "ankle": 0.089,
}
COCO_SIGMAS = {"nose": 0.026} | {
    f"{side}_{part}": sigma for part, sigma in _PAIRED_SIGMAS.items() for side in ("left", "right")
}
_OTHER_SIGMA = 0.05
MOST_OBJECTS = 100
_MOST_POINTS = 2000


class Instance(NamedTuple):
    """One object. A rotated box has one part, of two corners. Keypoints are one part, with () for a missing one."""

    name: str
    parts: tuple[_Outline, ...]
    degrees: float = 0.0  # of a rotated box: clockwise about its centre, in the original image
    area: float | None = None  # of a labelled object with keypoints


class Crowd(NamedTuple):
    name: str
    box: tuple[float, ...]


def read_instance(item: Any, context: Context) -> Instance | None:
    options = context.options
    shape = item.get(options.output) if isinstance(item, dict) else None
    if not isinstance(shape, list) or not shape:
        return None
    name = str(item.get("label", "")) if options.find == "all" else ""
    if options.output == "rotated_box":
        numbers = as_numbers(shape) or ()
        is_a_box = len(numbers) == 5 and numbers[0] < numbers[2] and numbers[1] < numbers[3]
        return Instance(name, ((numbers[:2], numbers[2:4]),), numbers[4]) if is_a_box else None
    if options.output == "keypoints":
        points = tuple(map(_keypoint, shape))
        are_points = len(points) == len(options.keypoints) and all(len(point) in (0, 2) for point in points)
        return Instance(name, (points,)) if are_points and any(points) else None
    flat = as_numbers(shape)
    if flat:  # as COCO writes it
        shape = [list(flat[start : start + 2]) for start in range(0, len(flat), 2)]
    # Something may hide an object's middle, and its polygon is then a list of parts.
    has_parts = isinstance(shape[0], list) and bool(shape[0]) and isinstance(shape[0][0], list)
    if has_parts and not all(isinstance(part, list) for part in shape):
        return None
    parts = tuple(tuple(as_numbers(point) or () for point in part) for part in (shape if has_parts else [shape]))
    are_polygons = all(len(part) >= 3 and all(len(point) == 2 for point in part) for part in parts)
    return Instance(name, parts) if are_polygons and sum(map(len, parts)) <= _MOST_POINTS else None


def _keypoint(written: Any) -> _Point:
    """Reads [x, y], COCO's [x, y, visibility] or null. What is none of those gets a wrong length."""
    point = () if written is None else as_numbers(written) or (0.0,)
    if len(point) == 3:
        return point[:2] if point[2] else ()
    return point


def mapped(instance: Instance, convert: Any) -> Instance:
    parts = tuple(tuple(tuple(convert(point)) if point else () for point in part) for part in instance.parts)
    return instance._replace(parts=parts)


def as_written(instance: Instance, context: Context) -> Instance:
    """Returns the object in the model's units and in whole numbers."""
    frame = image_frame(context)
    if context.options.output != "rotated_box":
        return mapped(instance, frame.label)
    first, second = instance.parts[0]
    box = tuple(frame.label([*first, *second]))
    return instance._replace(parts=((box[:2], box[2:]),), degrees=round(instance.degrees))


def moved_instance(instance: Instance, move: Move, output: str) -> Instance:
    factor = (move.after[0][2] - move.after[0][0]) / (move.before[0][2] - move.before[0][0])
    if output != "rotated_box":
        return mapped(instance, move.coordinates)._replace(area=instance.area and instance.area * factor**2)
    (left, top), (right, bottom) = instance.parts[0]
    x, y = move.coordinates(centre(instance.parts[0]))
    half_width = factor * (right - left) / 2
    half_height = factor * (bottom - top) / 2
    corners = ((x - half_width, y - half_height), (x + half_width, y + half_height))
    return instance._replace(parts=(corners,), degrees=-instance.degrees if move.kind == "flip" else instance.degrees)


def centre(corners: _Outline) -> _Point:
    (left, top), (right, bottom) = corners
    return (left + right) / 2, (top + bottom) / 2


def points_of(instance: Instance) -> list[_Point]:
    return [point for part in instance.parts for point in part if point]


def outlines(instance: Instance, context: Context) -> tuple[_Outline, ...]:
    if context.options.output != "rotated_box":
        return instance.parts
    first, second = instance.parts[0]
    return (tuple(rotated_corners([*first, *second], instance.degrees)),)


def similarity(instance: Instance | None, true: Instance, context: Context) -> float:
    """Returns the IoU or the OKS of two objects in original pixels, or 0 if their classes differ."""
    options = context.options
    if instance is None or normalise_name(instance.name) != normalise_name(true.name):
        return 0.0
    if options.output != "keypoints":
        return polygon_iou(outlines(instance, context), outlines(true, context))
    sigmas = options.sigmas or [COCO_SIGMAS.get(name, _OTHER_SIGMA) for name in options.keypoints]
    # Without the object's area, a square on the points' longer side gives a line of them a size too.
    area = true.area or max(1.0, float(np.ptp(points_of(true), axis=0).max()) ** 2 / 4)
    return keypoint_similarity(instance.parts[0], true.parts[0], sigmas, area)


def share_inside(instance: Instance | None, crowd: Crowd, context: Context) -> float:
    """Returns the share of the object's area, or of its keypoints, that lies in the box of a crowd of its class."""
    if instance is None or normalise_name(instance.name) != normalise_name(crowd.name):
        return 0.0
    left, top, right, bottom = crowd.box
    if context.options.output != "keypoints":
        return polygon_iou(outlines(instance, context), [rotated_corners(crowd.box, 0)], over_union=False)
    points = points_of(instance)
    return sum(left <= x <= right and top <= y <= bottom for x, y in points) / len(points)
