"""The overlap of boxes and of time spans, and the threshold that it must reach."""

from collections.abc import Mapping, Sequence
from typing import Literal

Threshold = float | Mapping[float, float] | Literal["dynamic"] | None
DYNAMIC_THRESHOLD = {0.10: 0.85, 0.25: 0.95, 1.0: 0.99}  # V-Triune's schedule
ROUNDING = 1e-12  # an overlap this close below a threshold has reached it


def box_iou(first: Sequence[float], second: Sequence[float]) -> float:
    """Returns the IoU of two `[x1, y1, x2, y2]` boxes. A box with reversed corners overlaps nothing."""
    width = min(first[2], second[2]) - max(first[0], second[0])
    height = min(first[3], second[3]) - max(first[1], second[1])
    if width <= 0 or height <= 0 or width * height == 0:
        return 0.0
    areas = sum((box[2] - box[0]) * (box[3] - box[1]) for box in (first, second))
    return min(1.0, width * height / (areas - width * height))


def span_iou(first: Sequence[float], second: Sequence[float]) -> float:
    """Returns the IoU of two `[start, end]` spans. A span that ends before it starts overlaps nothing."""
    intersection = min(first[1], second[1]) - max(first[0], second[0])
    union = max(first[1], second[1]) - min(first[0], second[0])
    return intersection / union if intersection > 0 else 0.0


def threshold_at(threshold: Threshold, progress: float) -> float:
    """Returns the threshold that holds when the share `progress` of training is done.

    `threshold` is None, a number, "dynamic" or a `{progress: threshold}` schedule. If a schedule's first key is 0, each
    threshold holds from that share of training on. Otherwise its last key must be 1, and each threshold holds until
    that share of training.
    """
    if threshold is None:
        return 0.0
    if isinstance(threshold, int | float):
        return threshold
    schedule = DYNAMIC_THRESHOLD if isinstance(threshold, str) else threshold
    if 0 in schedule:
        return schedule[max(start for start in schedule if start <= progress)]
    return schedule[min(end for end in schedule if end >= progress)]


def apply_threshold(value: float, threshold: float) -> float:
    """Returns the value if it reaches the threshold, up to floating-point rounding, and otherwise 0."""
    return value if value >= threshold - ROUNDING else 0.0
