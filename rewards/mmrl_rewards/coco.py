"""COCO's detection metrics for a data set, through pycocotools."""

import io
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any, NamedTuple

from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from mmrl_rewards.regions import Region
from mmrl_rewards.text import class_name


class TrueObject(NamedTuple):
    region: Region
    crowd: bool = False
    area: float | None = None  # of its mask, which decides its size class; by default the box's


def coco_metrics(images: Sequence[tuple[Sequence[Region], Sequence[TrueObject]]]) -> dict[str, float]:
    """From each image's predicted and true objects. A figure that the labels leave undefined is left out."""
    names = sorted({class_name(each.region.label or "") for _, true in images for each in true})
    classes = {name: number for number, name in enumerate(names)}
    found, expected = [], []
    for image, (predicted, true) in enumerate(images):
        for region in predicted:
            if class_name(region.label or "") in classes:
                found.append(_annotation(image, region, classes) | {"score": region.confidence})
        for each in true:
            area = {} if each.area is None else {"area": each.area}
            expected.append(_annotation(image, each.region, classes) | {"iscrowd": int(each.crowd)} | area)
    if not expected:
        return {}
    with redirect_stdout(io.StringIO()):  # pycocotools narrates
        run = COCOeval(*(_data_set(each, len(images), len(classes)) for each in (expected, found)), "bbox")
        run.params.maxDets = [100]
        run.evaluate()
        run.accumulate()
    precision = run.eval["precision"][..., 0]  # IoU threshold, recall, class, size
    slices = {"ap": precision[..., 0], "ap50": precision[0, ..., 0], "ap75": precision[5, ..., 0]}
    slices |= {f"ap_{size}": precision[..., number] for number, size in enumerate(["small", "medium", "large"], 1)}
    slices["ar"] = run.eval["recall"][..., 0, 0]
    return {name: float(values[values > -1].mean()) for name, values in slices.items() if (values > -1).any()}


def _annotation(image: int, region: Region, classes: dict[str, int]) -> dict[str, Any]:
    left, top, right, bottom = region.coordinates
    # Rounding gives back the width that a COCO file held, where an IoU can lie exactly on a threshold.
    width, height = (max(0.0, round(side, 8)) for side in (right - left, bottom - top))
    category = classes[class_name(region.label or "")]
    return {"image_id": image, "category_id": category, "bbox": [left, top, width, height], "area": width * height}


def _data_set(annotations: list[dict[str, Any]], images: int, classes: int) -> Any:
    data = COCO()
    data.dataset = {
        "images": [{"id": number} for number in range(images)],
        "categories": [{"id": number} for number in range(classes)],
        "annotations": [each | {"id": number} for number, each in enumerate(annotations, start=1)],  # 0 is "unmatched"
    }
    data.createIndex()
    return data
