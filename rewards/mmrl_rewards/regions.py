"""Reads boxes and points in the forms that models write them."""

import re
from typing import Any, NamedTuple

from mmrl_rewards.literals import as_number, as_numbers, parse_literals, strip_fences
from mmrl_rewards.text import is_refusal

# These two are keyed by the number of coordinates: 4 for a box, and 2 for a point.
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


class Region(NamedTuple):
    """A box or a point, with the class and the index of the image that the answer names for it."""

    coordinates: tuple[float, ...]  # x1, y1, x2, y2 for a box, and x, y for a point
    label: str | None = None
    image: float | None = None
    confidence: float = 1.0  # ranks boxes in COCO's metrics; no reward reads it


def parse_boxes(answer: str) -> list[Region] | None:
    """Returns the answer's boxes: an empty list if it says that there are none, and None if it cannot be read."""
    return _parse(answer, 4)


def parse_points(answer: str) -> list[Region] | None:
    """As `parse_boxes`, for points."""
    return _parse(_POINT_ATTRIBUTES.sub(r"[\2, \3]", answer), 2)


def _parse(answer: str, size: int) -> list[Region] | None:
    """Reads the regions that have `size` coordinates."""
    answer = strip_fences(answer)
    if len(answer) < 200:
        if _NOTHING.fullmatch(answer.lower()) and " or " not in answer and not is_refusal(answer):
            return []
        bare_numbers = as_numbers(answer.replace(",", " ").split())
        if bare_numbers and len(bare_numbers) == size:
            return [Region(bare_numbers)]
    pieces = _NAMED.split(answer)  # text, name, text, name, text, ...
    labels = [None, *pieces[1::2]]
    regions: list[Region] = []
    for label, text in zip(labels, pieces[::2], strict=True):
        values = parse_literals(text)
        if values is None:
            return None
        try:
            _collect(values, size, Region((), label), regions)
        except (ValueError, RecursionError):
            return None
    return regions or None


def _collect(value: Any, size: int, known: Region, regions: list[Region]) -> None:
    """Appends the regions in a parsed value. `known` carries the label and the image that an enclosing value gave."""
    if isinstance(value, dict):
        _collect_from_mapping(value, size, known, regions)
    elif isinstance(value, list) and value:
        numbers = as_numbers(value)
        if numbers:
            if len(numbers) == size:
                regions.append(Region(numbers, known.label, known.image, known.confidence))
            elif len(numbers) > 1:
                raise ValueError("the wrong number of coordinates")
        elif size == 4 and len(value) % 2 == 0 and all(len(as_numbers(item) or ()) == 2 for item in value):
            # Each box is written as two corners.
            for corner, opposite in zip(value[::2], value[1::2], strict=True):
                _collect(corner + opposite, size, known, regions)
        elif len([item for item in value if type(item) in (int, float)]) > 1:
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
            if key == "label" or label is known.label:  # "label" wins, and otherwise the first of these keys
                label = item
        elif key in _IMAGE_KEYS:
            image = as_number(item)
        elif key in ("score", "confidence"):
            confidence = as_number(item) or 0.0
        elif key in _AXIS_KEYS[size]:
            places.append([mapping.get(axis) for axis in _AXIS_KEYS[size][key]])
    for place in places:
        before = len(regions)
        numbers = as_numbers(place)
        if numbers and len(numbers) == size:
            regions.append(Region(numbers, label, image, confidence))
        else:
            _collect(place, size, Region((), label, image, confidence), regions)
        if len(regions) == before:
            raise ValueError("no coordinates where they belong")
    if not places:  # the keys may be the labels, as in {"dog": [...]}
        for key, item in mapping.items():
            _collect(item, size, Region((), label or key, image, confidence), regions)
