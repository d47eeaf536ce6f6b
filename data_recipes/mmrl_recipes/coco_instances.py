"""The polygons and keypoints in COCO's annotations, which the recipe `coco` passes over."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from mmrl import LeftOut, Sample, UserError
from mmrl_recipes._boxes import Item, LabelledBox, LabelledImage, LabelsOn, class_name, parse_numbers, round_coordinates
from mmrl_recipes._paths import takes_text_paths
from mmrl_recipes.coco import CocoFile, id_text

Output = Literal["rotated_box", "polygon", "keypoints"]


@takes_text_paths
def coco_instances(
    annotations: Path,
    images: Path | None = None,
    output: Output = "polygon",
    find: Literal["all", "one"] = "all",
    classes: list[str] | None = None,
    labels_on: LabelsOn = "auto",
) -> Iterator[Item]:
    """Yields rows for `instances`. A rotated box is the smallest rectangle around an object's polygon.

    An object without such a shape, as a crowd or a person without keypoints is, becomes a crowd. With `find: one` there
    is a row for each object that is the only one of its class in its image.
    """
    data = CocoFile(annotations, images, with_polygons=True)
    known = [name for key, name in data.class_names.items() if key not in data.unused_parents()]
    names = list(dict.fromkeys(map(class_name, classes or known)))
    unknown = sorted(set(names) - set(known))
    if unknown:
        raise UserError(f"classes: there is no {unknown[0]!r}; choose from {', '.join(known)}")
    options: dict[str, Any] = {"output": output, "find": find}
    if output == "keypoints":
        options["keypoints"] = _keypoint_names(data, names, annotations)
    by_image = defaultdict(list)
    for annotation in data.annotations:
        by_image[id_text(annotation["image_id"])].append(annotation)
    for image in data.labelled_images(labels_on):
        if isinstance(image, UserError):
            yield image
            continue
        as_written = data.labelled_image(image.id, by_image[image.id], "upright")
        if not isinstance(as_written, LabelledImage) or as_written.objects != image.objects:
            yield LeftOut("photos whose shapes were drawn before the photo was turned upright")
            continue
        try:
            pairs = zip(image.objects, by_image[image.id], strict=True)
            items = [_item(labelled, annotation, output) for labelled, annotation in pairs if labelled.label in names]
        except UserError as error:
            yield UserError(f"{image.origin}: {error}")
            continue
        row = Sample(id=image.id, task="instances", images=[image.source], verifier=options, origin=image.origin)
        if find == "all":
            yield replace(row, question=f"Detect all objects of these classes: {', '.join(names)}.", answer=items)
        else:
            yield from _single_objects(row, items)
    yield LeftOut("annotations of images that the file does not list", data.orphan_count)


def _keypoint_names(data: CocoFile, names: list[str], path: Path) -> list[str]:
    lists = {tuple(data.keypoint_names[key]) for key, name in data.class_names.items() if name in names}
    if lists == {()}:
        raise UserError(f"{path} lists no `keypoints`; COCO's own are in its files person_keypoints_*.json")
    if len(lists) != 1:
        raise UserError(
            f"{path}: the categories do not all list the same `keypoints`; pick some that do with `classes`"
        )
    return list(lists.pop())


def _single_objects(row: Sample, items: list[dict[str, Any]]) -> Iterator[Item]:
    for item in items:
        name = item["label"]
        if item.get("crowd") or sum(other["label"] == name for other in items) > 1:
            yield LeftOut("objects that are a crowd, or whose image has another of the same class")
        else:
            answer = {key: value for key, value in item.items() if key != "label"}
            yield replace(row, id=f"{row.id}-{name}", question=f"the {name}", answer=answer)


def _item(labelled: LabelledBox, annotation: dict[str, Any], output: Output) -> dict[str, Any]:
    shape = None if labelled.crowd else _shape(annotation, output)
    if shape is None:
        return {"label": labelled.label, "box": round_coordinates(labelled.box), "crowd": True}
    item = {"label": labelled.label, output: shape}
    return item | {"area": labelled.area} if output == "keypoints" and labelled.area else item


def _shape(annotation: dict[str, Any], output: Output) -> Any:
    if output == "keypoints":
        triples = _in_tuples(annotation.get("keypoints") or [], 3)
        points = [round_coordinates([x, y]) if visibility else None for x, y, visibility in triples]
        return points if any(points) else None
    segmentation = annotation.get("segmentation")
    if not isinstance(segmentation, list):  # a mask in run lengths has no polygon
        return None
    parts = [[round_coordinates(point) for point in _in_tuples(part, 2)] for part in segmentation]
    parts = [part for part in parts if len(part) >= 3]
    if not parts:
        return None
    if output == "rotated_box":
        return _smallest_rectangle([point for part in parts for point in part])
    return parts[0] if len(parts) == 1 else parts


def _in_tuples(values: Any, size: int) -> list[tuple[float, ...]]:
    if not isinstance(values, list):
        raise UserError(f"expected a list of numbers, not {str(values)[:80]}")
    return [parse_numbers(values[start : start + size], size) for start in range(0, len(values), size)]


def _smallest_rectangle(points: list[list[float]]) -> list[float] | None:
    """Tries each edge of the convex hull, since the smallest rectangle lies along one. The angle is within 45 of 0."""
    from scipy.spatial import ConvexHull, QhullError  # slow to import

    try:
        hull = np.array(points, dtype=float)[ConvexHull(points).vertices]
    except QhullError:  # the points lie on one line
        return None
    rectangles = []
    for across, down in np.roll(hull, -1, axis=0) - hull:
        angle = (math.atan2(down, across) + math.pi / 4) % (math.pi / 2) - math.pi / 4
        axes = np.array([[math.cos(angle), math.sin(angle)], [-math.sin(angle), math.cos(angle)]])
        along_axes = hull @ axes.T
        sides = np.ptp(along_axes, axis=0)
        centre = (along_axes.min(axis=0) + sides / 2) @ axes
        rectangles.append((sides.prod(), [*(centre - sides / 2), *(centre + sides / 2), math.degrees(angle)]))
    return round_coordinates(min(rectangles)[1])
