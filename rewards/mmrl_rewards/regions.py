"""Reads boxes and points in the forms that models write them."""

import json
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from mmrl_rewards.literals import as_number, as_numbers, parse_literals, strip_fences
from mmrl_rewards.text import is_refusal

_PLACE_KEYS: dict[int, tuple[str, ...]] = {
    4: ("bbox_2d", "bbox", "box", "box_2d", "bounding_box"),
    2: ("point_2d", "point", "coordinate"),
}
_AXIS_KEYS: dict[int, dict[str, tuple[str, ...]]] = {
    4: {"x1": ("x1", "y1", "x2", "y2"), "xmin": ("xmin", "ymin", "xmax", "ymax")},
    2: {"x": ("x", "y")},
}
_LABEL_KEYS = "label", "class", "category", "name"
_IMAGE_KEYS = "image", "image_index", "image_id"
# Qwen2-VL and InternVL name an object, then give its boxes.
_NAMED = re.compile(r"(?:<\|object_ref_start\|>|<ref>)([^<]*+)(?:<\|object_ref_end\|>|</ref>)")
_NOTHING = re.compile(
    r"(?:null|none|nothing|not found|not present|\[\s*\]|\{\s*[\"']?\w+[\"']?:\s*(?:null|none|\[\s*\])\s*\}"
    r"|there (?:is|are) (?:none|no [a-z' -]{1,80})|no (?!the )[a-z' -]{1,80})\.?"
)
# Qwen2.5-VL writes points as <points x1="10" y1="20" x2=...>.
_POINT_ATTRIBUTES = re.compile(r'\bx(\d{0,3})="([\d.]{1,12})" y\1="([\d.]{1,12})"')
_PAIR = re.compile(r"[\[(]\s*+[-\d.]++\s*+,\s*+[-\d.]++\s*+[\])]")


class Region(NamedTuple):
    coordinates: tuple[float, ...]  # x1, y1, x2, y2 for a box, and x, y for a point
    label: str | None = None
    image: float | None = None
    confidence: float = 1.0  # ranks boxes in COCO's metrics; no reward reads it


def parse_boxes(answer: str) -> list[Region] | None:
    """All boxes in the answer; empty if it says that there are none, and None if it cannot be read."""
    return _parse(answer, 4)


def parse_points(answer: str) -> list[Region] | None:
    """As `parse_boxes`, for points."""
    return _parse(_points_as_lists(answer), 2)


def write_boxes(boxes: Iterable[Region]) -> str:
    return json.dumps([{"bbox_2d": list(box.coordinates), "label": box.label} for box in boxes], ensure_ascii=False)


def without_lists(answer: str) -> str:
    """What is left once the coordinates are gone, such as the count after a list of points."""
    return _PAIR.sub(" ", _points_as_lists(answer)).replace("point_2d", "")


def _points_as_lists(answer: str) -> str:
    return _POINT_ATTRIBUTES.sub(r"[\2, \3]", answer)


def _parse(answer: str, size: int) -> list[Region] | None:
    answer = strip_fences(answer)
    if len(answer) < 200:
        if _NOTHING.fullmatch(answer.lower()) and " or " not in answer and not is_refusal(answer):
            return []
        if len(bare := as_numbers(answer.replace(",", " ").split()) or ()) == size:
            return [Region(bare)]
    pieces = _NAMED.split(answer)
    regions: list[Region] = []
    for label, text in zip([None, *pieces[1::2]], pieces[::2], strict=True):
        values = parse_literals(text)
        if values is None:
            return None
        try:
            _collect(values, size, Region((), label), regions)
        except (ValueError, RecursionError):
            return None
    return regions or None


def _collect(value: Any, size: int, known: Region, regions: list[Region]) -> None:
    """`known` carries the label and image that an enclosing value gave."""
    if isinstance(value, dict):
        _collect_from_mapping(value, size, known, regions)
    elif isinstance(value, list) and value:
        if numbers := as_numbers(value):
            if len(numbers) == size:
                regions.append(Region(numbers, *known[1:]))
            elif len(numbers) > 1:
                raise ValueError("the wrong number of coordinates")
        elif size == 4 and len(value) % 2 == 0 and all(len(as_numbers(item) or ()) == 2 for item in value):
            for corner, opposite in zip(value[::2], value[1::2], strict=True):
                _collect(corner + opposite, size, known, regions)
        elif sum(type(item) in (int, float) for item in value) > 1:
            raise ValueError("a coordinate is not a finite number")
        else:
            for item in value:
                _collect(item, size, known, regions)


def _collect_from_mapping(mapping: dict[str, Any], size: int, known: Region, regions: list[Region]) -> None:
    _, label, image, confidence = known
    places = []
    for key, item in mapping.items():
        if key in _PLACE_KEYS[size]:
            places.append(item)
        elif key in _LABEL_KEYS and isinstance(item, str):
            label = item if key == "label" or label is known.label else label
        elif key in _IMAGE_KEYS:
            image = as_number(item)
        elif key in ("score", "confidence"):
            confidence = as_number(item) or 0.0
        elif key in _AXIS_KEYS[size]:
            places.append([mapping.get(axis) for axis in _AXIS_KEYS[size][key]])
    for place in places:
        before = len(regions)
        if len(numbers := as_numbers(place) or ()) == size:
            regions.append(Region(numbers, label, image, confidence))
        else:
            _collect(place, size, Region((), label, image, confidence), regions)
        if len(regions) == before:
            raise ValueError("no coordinates where they belong")
    if not places:
        for key, item in mapping.items():
            _collect(item, size, Region((), label or key, image, confidence), regions)
