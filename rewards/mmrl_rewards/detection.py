"""Scores a set of labelled boxes, or of points, by one-to-one matching."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmrl_rewards.geometry import ROUNDING
from mmrl_rewards.regions import Region
from mmrl_rewards.text import class_name

Array = NDArray[np.float64]
_COCO_THRESHOLDS = [level / 100 for level in range(50, 100, 5)]


@dataclass(frozen=True)
class Matching:
    overlaps: list[float]  # of the matched pairs, in ascending order
    predicted: int
    true: int

    def f1(self) -> float:
        """F1 in which a match counts for its overlap. With one box on each side, that is their IoU."""
        return min(1.0, 2 * sum(self.overlaps) / (self.predicted + self.true)) if self.predicted + self.true else 1.0

    def with_miss_penalty(self, penalty: float) -> float:
        """The overlaps less `penalty` for each missed object, over the objects and the surplus boxes."""
        missed, surplus = self.true - len(self.overlaps), self.predicted - len(self.overlaps)
        return max(0.0, sum(self.overlaps) - penalty * missed) / (self.true + surplus) if self.true + surplus else 1.0

    def precision_and_recall(self, threshold: float) -> tuple[float, float]:
        hits, both_empty = len(self.overlaps) - bisect_left(self.overlaps, threshold), not self.predicted + self.true
        return hits / self.predicted if self.predicted else both_empty, hits / self.true if self.true else both_empty


class Detections:
    """Predicted boxes against true ones. A box can match only within its class, and an exact copy never matches.

    As in COCO, an unmatched box that lies mostly inside a crowd of its class is neither right nor wrong.
    """

    def __init__(self, predicted: Iterable[Region], true: Iterable[Region], crowds: Iterable[Region] = ()) -> None:
        copies = Counter(_keys(predicted))
        boxes, truth, crowd = sorted(copies), sorted(set(_keys(true))), _keys(crowds)
        self._copies = [copies[box] - 1 for box in boxes]
        self._labels, self._true_labels = [label for label, _ in boxes], [label for label, _ in truth]
        self._overlaps = _overlaps(boxes, truth, of_union=True)
        self._in_crowd = [False] * len(boxes)
        if crowd:
            self._in_crowd = [max(row) >= 0.5 for row in _overlaps(boxes, crowd, of_union=False).tolist()]
        self._matchings: dict[float, Matching] = {}

    def match(self, threshold: float = 0.0) -> Matching:
        """The assignment with the largest total IoU, among pairs that reach the threshold."""
        if threshold not in self._matchings:
            pairs = _assign(self._overlaps * (self._overlaps >= threshold - ROUNDING) if threshold else self._overlaps)
            excused = sum(inside and row not in pairs for row, inside in enumerate(self._in_crowd))
            counts = len(self._labels) + sum(self._copies) - excused, len(self._true_labels)
            self._matchings[threshold] = Matching(sorted(pairs.values()), *counts)
        return self._matchings[threshold]

    def class_f1(self) -> float:
        """How well the classes and their numbers agree, wherever the boxes are."""
        common = sum(min(self._labels.count(name), self._true_labels.count(name)) for name in set(self._true_labels))
        return Matching([1.0] * common, len(self._labels) + sum(self._copies), len(self._true_labels)).f1()

    def mean_average_precision(self, threshold: float = 0.0) -> float:
        """COCO's AP over IoU 0.5 to 0.95 for one image, times min(1, objects / boxes).

        The boxes have no confidences, so they all tie and a class's curve has one point: no order hides a false
        positive. A class that the image lacks counts as an AP of 0.
        """
        counts = self.match(threshold)
        if not counts.true or not counts.predicted:
            return counts.f1()
        rows, columns = (each.tolist() for each in self._overlaps.nonzero())
        pairs = sorted(zip(self._overlaps[rows, columns].tolist(), rows, columns, strict=True))
        # Levels that admit the same pairs have the same AP.
        starts = Counter(bisect_left(pairs, (max(level, threshold) - ROUNDING,)) for level in _COCO_THRESHOLDS)
        total = sum(levels * self._precision(pairs[start:]) for start, levels in starts.items())
        return min(1.0, counts.true / counts.predicted) * total / len(_COCO_THRESHOLDS)

    def _precision(self, pairs: list[tuple[float, int, int]]) -> float:
        """The mean over classes of AP at 101 recall points, where only these pairs may match."""
        matched = {row for _, row, _ in pairs}
        if not len(pairs) == len(matched) == len({column for _, _, column in pairs}):  # some compete
            admitted = np.zeros_like(self._overlaps)
            admitted[[row for _, row, _ in pairs], [column for _, _, column in pairs]] = 1
            matched = set(_assign(admitted))
        hits, boxes = dict.fromkeys(self._labels, 0), dict.fromkeys(self._labels, 0)
        for row, label in enumerate(self._labels):
            hits[label] += row in matched
            boxes[label] += self._copies[row] + (row in matched or not self._in_crowd[row])
        values = (
            n / boxes[name] * (100 * n // self._true_labels.count(name) + 1) / 101 for name, n in hits.items() if n
        )
        return sum(values) / len({*self._true_labels, *(name for name, count in boxes.items() if count)})


def match_points(predicted: Sequence[Sequence[float]], true: Sequence[Sequence[float]], radius: float) -> Matching:
    """A match counts 1 on the spot, and falls to 0 at `radius`. An exact copy never matches."""
    points, truth = (np.array(sorted(set(map(tuple, each))), float).reshape(-1, 2) for each in (predicted, true))
    distances = np.linalg.norm(points[:, None] - truth, axis=-1)
    return Matching(sorted(_assign((1 - distances / radius).clip(0)).values()), len(predicted), len(truth))


_Key = tuple[str, tuple[float, ...]]


def _keys(regions: Iterable[Region]) -> list[_Key]:
    return [(class_name(label or ""), tuple(box)) for box, label, _, _ in regions]


def _overlaps(rows: Sequence[_Key], columns: Sequence[_Key], of_union: bool) -> Array:
    """Within a class: each intersection over the union, or else over the row's box."""
    shares = np.zeros((len(rows), len(columns)))
    by_class = defaultdict(list)
    for column, (label, box) in enumerate(columns):
        by_class[label].append((column, box))
    # Few pairs touch, so at an image's scale this loop beats array arithmetic.
    for row, (label, (left, top, right, bottom)) in enumerate(rows):
        for column, (x1, y1, x2, y2) in by_class.get(label, ()):
            if left < x2 and x1 < right and top < y2 and y1 < bottom and left < right and top < bottom:
                common = (min(right, x2) - max(left, x1)) * (min(bottom, y2) - max(top, y1))
                whole = (right - left) * (bottom - top) + ((x2 - x1) * (y2 - y1) - common if of_union else 0)
                shares[row, column] = min(1.0, common / whole) if common else 0.0
    return shares


def _assign(values: Array) -> dict[int, float]:
    """Each matched row's value."""
    # Of two assignments with one total, the one with more matches wins, whatever the order of the rows.
    rows, columns = _hungarian()(values + 1e-9 * np.sign(values), maximize=True)
    return {row: value for row, value in zip(rows.tolist(), values[rows, columns].tolist(), strict=True) if value > 0}


@cache
def _hungarian() -> Any:
    from scipy.optimize import linear_sum_assignment  # slow to import, and most tasks never need it

    return linear_sum_assignment
