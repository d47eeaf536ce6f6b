"""Average precision of rotated boxes, polygons and keypoints, through pycocotools."""

import io
import math
from contextlib import redirect_stdout
from typing import Any, NamedTuple

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from mmrl import Context
from mmrl_rewards import (
    normalise_name,
)
from mmrl_tasks.instance_shapes import MOST_OBJECTS, Crowd, Instance, share_inside, similarity


class AnsweredImage(NamedTuple):
    """The objects of one answer and of its label, in original pixels."""

    found: list[Instance]
    true: list[Instance | Crowd]
    context: Context


def average_precision(images: list[AnsweredImage]) -> dict[str, float]:
    """Runs COCO's evaluation with the shapes' similarity in the place of the boxes' IoU."""
    found: list[dict[str, Any]] = []
    true: list[dict[str, Any]] = []
    for number, image in enumerate(images):
        entry = {"image_id": number, "area": 1, "score": 1}
        found += [entry | {"object": instance} for instance in image.found]
        true += [entry | {"object": item, "iscrowd": isinstance(item, Crowd)} for item in image.true]
    names = sorted({normalise_name(entry["object"].name) for entry in true})
    with redirect_stdout(io.StringIO()):  # pycocotools prints its progress
        evaluation = COCOeval(_coco(true, len(images), names), _coco(found, len(images), names), "bbox")
        evaluation.params.maxDets = [MOST_OBJECTS]
        evaluation.params.areaRng = [[0, math.inf]]

        def similarities(image_id: int, class_id: int) -> Any:
            rows = [entry["object"] for entry in evaluation._dts[image_id, class_id]]
            columns = [entry["object"] for entry in evaluation._gts[image_id, class_id]]
            matrix = np.zeros((len(rows), len(columns)))
            for row, column in np.ndindex(matrix.shape):
                measure: Any = share_inside if isinstance(columns[column], Crowd) else similarity
                matrix[row, column] = measure(rows[row], columns[column], images[image_id].context)
            return matrix if matrix.size else []

        evaluation.computeIoU = similarities
        evaluation.evaluate()
        if names:
            evaluation.accumulate()
    if not names:
        return {}
    precision = evaluation.eval["precision"]  # its first axis is the threshold, from 0.5 to 0.95
    slices = {"ap": precision, "ap50": precision[0], "ap75": precision[5]}
    return {name: float(values[values > -1].mean()) for name, values in slices.items() if (values > -1).any()}


def _coco(entries: list[dict[str, Any]], image_count: int, names: list[str]) -> Any:
    annotations: list[dict[str, Any]] = []
    for entry in entries:
        name = normalise_name(entry["object"].name)
        if name in names:  # The ids start at 1, because pycocotools uses 0 for "unmatched".
            annotations.append(entry | {"id": len(annotations) + 1, "category_id": names.index(name)})
    data = COCO()
    data.dataset = {
        "images": [{"id": number} for number in range(image_count)],
        "categories": [{"id": number} for number in range(len(names))],
        "annotations": annotations,
    }
    data.createIndex()
    return data
