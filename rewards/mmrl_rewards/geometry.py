"""Overlap of boxes, and the threshold that it must reach."""

from collections.abc import Mapping, Sequence
from typing import Literal

Threshold = float | Mapping[float, float] | Literal["dynamic"] | None
DYNAMIC_THRESHOLD = {0.10: 0.85, 0.25: 0.95, 1.0: 0.99}  # V-Triune's
ROUNDING = 1e-12  # an overlap this close below a threshold has reached it


def box_iou(first: Sequence[float], second: Sequence[float]) -> float:
    """Of two `[x1, y1, x2, y2]`. A box with reversed corners overlaps nothing."""
    width = min(first[2], second[2]) - max(first[0], second[0])
    height = min(first[3], second[3]) - max(first[1], second[1])
    if width <= 0 or height <= 0 or width * height == 0:
        return 0.0
    areas = sum((box[2] - box[0]) * (box[3] - box[1]) for box in (first, second))
    return min(1.0, width * height / (areas - width * height))


def span_iou(first: Sequence[float], second: Sequence[float]) -> float:
    """Of two `[start, end]`. A span that ends before it starts overlaps nothing."""
    common = min(first[1], second[1]) - max(first[0], second[0])
    return common / (max(first[1], second[1]) - min(first[0], second[0])) if common > 0 else 0.0


def has_area(box: Sequence[float]) -> bool:
    return box[0] < box[2] and box[1] < box[3]


def centre(box: Sequence[int]) -> list[int]:
    return [(box[0] + box[2]) // 2, (box[1] + box[3]) // 2]


def contains(box: Sequence[float], point: Sequence[float]) -> bool:
    return box[0] <= point[0] <= box[2] and box[1] <= point[1] <= box[3]


def threshold_at(threshold: Threshold, progress: float) -> float:
    """A schedule that starts at 0 says from when each threshold holds; one that ends at 1 says until when."""
    if threshold is None:
        return 0.0
    if isinstance(threshold, int | float):
        return threshold
    schedule = DYNAMIC_THRESHOLD if isinstance(threshold, str) else threshold
    if 0 in schedule:
        return schedule[max(start for start in schedule if start <= progress)]
    return schedule[min(end for end in schedule if end >= progress)]


def above(overlap: float, threshold: float) -> float:
    """The overlap if it reaches the threshold, else 0."""
    return overlap if overlap >= threshold - ROUNDING else 0.0
