"""Reads boxes and points in the forms that models write them."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from mmrl_rewards.literals import as_number, as_numbers, parse_literals, strip_fences

_PLACE_KEYS: dict[int, tuple[str, ...]] = {
    4: ("bbox_2d", "bbox", "box", "box_2d", "bounding_box"),
    2: ("point_2d", "point", "coordinate", "position"),
}
_AXIS_KEYS: dict[int, list[tuple[str, ...]]] = {
    4: [("x1", "y1", "x2", "y2"), ("xmin", "ymin", "xmax", "ymax")],
    2: [("x", "y")],
}
_LABEL_KEYS = "label", "class", "category", "name"
_IMAGE_KEYS = "image", "image_index", "image_id"
# Qwen2-VL and InternVL name an object, then give its boxes.
_NAMED = re.compile(r"(?:<\|object_ref_start\|>|<ref>)([^<]*+)(?:<\|object_ref_end\|>|</ref>)")
_NOTHING = re.compile(
    r"(?:null|none|nothing|not found|not present|(?:there (?:is|are) )?(?:none|no [a-z ]{1,80})|\[\s*\])\.?"
)
_UNSURE = re.compile(r"\b(?:or|idea|clue)\b")


class Region(NamedTuple):
    coordinates: tuple[float, ...]  # x1, y1, x2, y2 for a box, and x, y for a point
    label: str | None = None
    image: float | None = None


def parse_boxes(answer: str) -> list[Region] | None:
    """All boxes in the answer; empty if it says that there are none, and None if it cannot be read."""
    return _parse(answer, 4)


def parse_points(answer: str) -> list[Region] | None:
    """As `parse_boxes`, for points."""
    return _parse(answer, 2)


def _parse(answer: str, size: int) -> list[Region] | None:
    answer = strip_fences(answer)
    if _NOTHING.fullmatch(answer.lower()) and not _UNSURE.search(answer.lower()):
        return []
    bare = as_numbers(answer.replace(",", " ").split(maxsplit=size))
    if bare and len(bare) == size:
        return [Region(bare)]
    pieces = _NAMED.split(answer)
    regions: list[Region] = []
    for label, text in zip([None, *pieces[1::2]], pieces[::2], strict=True):
        values = parse_literals(text)
        if values is None:
            return None
        try:
            regions += _walk(values, size, Region((), label))
        except (ValueError, RecursionError):
            return None
    return regions or None


def _walk(value: Any, size: int, known: Region) -> Iterator[Region]:
    """`known` carries the label and image that an enclosing value gave."""
    if isinstance(value, dict):
        yield from _walk_mapping(value, size, known)
    elif isinstance(value, list) and value:
        if numbers := as_numbers(value):
            if len(numbers) == size:
                yield Region(numbers, known.label, known.image)
            elif len(numbers) > 1:
                raise ValueError("the wrong number of coordinates")
        elif size == 4 and len(value) % 2 == 0 and all(len(as_numbers(item) or ()) == 2 for item in value):
            for corner, opposite in zip(value[::2], value[1::2], strict=True):
                yield from _walk(corner + opposite, size, known)
        elif sum(isinstance(item, int | float) for item in value) > 1:
            raise ValueError("a coordinate is not a finite number")
        else:
            for item in value:
                yield from _walk(item, size, known)


def _walk_mapping(mapping: dict[str, Any], size: int, known: Region) -> Iterator[Region]:
    label = next((mapping[key] for key in _LABEL_KEYS if key in mapping), known.label)
    image = next((as_number(mapping[key]) for key in _IMAGE_KEYS if key in mapping), known.image)
    known = Region((), label if isinstance(label, str) else None, image)
    places = [mapping[key] for key in _PLACE_KEYS[size] if key in mapping]
    places += [[mapping[key] for key in keys] for keys in _AXIS_KEYS[size] if mapping.keys() >= set(keys)]
    for place in places:
        found = list(_walk(place, size, known))
        if not found:
            raise ValueError("no coordinates where they belong")
        yield from found
    if not places:
        for key, item in mapping.items():
            yield from _walk(item, size, known._replace(label=known.label or key))
