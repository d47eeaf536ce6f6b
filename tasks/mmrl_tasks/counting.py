"""How many objects are there?"""

import json
from statistics import fmean
from typing import Literal

from PIL.Image import Image
from pydantic import Field

from mmrl import Context, Group, Sample, Score, Task
from mmrl_rewards import Region, parse_count, parse_points
from mmrl_rewards.detection import match_points
from mmrl_rewards.literals import as_number, as_numbers
from mmrl_rewards.regions import without_lists
from mmrl_tasks._drawing import draw_regions
from mmrl_tasks._labels import check_inside, frame_of, label_of, predicted_place, true_place, units, wrong_label


class Counting(Task):
    class Options(Task.Options):
        reward: Literal["exact", "distance", "points"] = "exact"
        point_radius: float = Field(default=0.05, gt=0)  # as a share of the image's longer side
        correct_at: float = Field(default=1.0, gt=0, le=1)

    def check(self, sample: Sample, context: Context) -> None:
        _count(sample)
        if context.options.reward == "points":
            check_inside(_points(sample), context)

    def instruction(self, sample: Sample, context: Context) -> str:
        if context.options.reward == "points":
            return f'Point to each, then count: {{"points": [[x, y], ...], "count": n}}, {units(context)}.'
        return "Answer with a number."

    def target(self, sample: Sample, context: Context) -> str:
        if context.options.reward == "points":
            return json.dumps({"points": list(map(frame_of(context).label, _points(sample))), "count": _count(sample)})
        return str(_count(sample))

    def verify(self, answer: str, sample: Sample, context: Context) -> Score:
        count, true = _stated_count(answer, context), _count(sample)
        if count is None:
            return Score(0.0, {"exact": 0.0}, parsed=False)
        parts = {"exact": float(count == true)}
        if context.options.reward == "distance":
            parts["closeness"] = max(0.0, 1 - abs(count - true) / max(true, 1))
        elif context.options.reward == "points":
            parts["points"] = _point_score(answer, sample, context)
        graded = parts.get("closeness", fmean(parts.values()))
        return Score(graded if context.training else parts["exact"], parts)

    def metrics(self, groups: list[Group]) -> dict[str, float]:
        """An answer that cannot be read is taken as 0."""
        errors = (
            abs((_stated_count(each.answer or "", group.context) or 0) - _count(group.sample))
            for group in groups
            for each in group.completions
        )
        return {"mae": fmean(errors)}

    def draw(self, sample: Sample, answer: str, context: Context) -> Image | None:
        if context.options.reward != "points":
            return None
        return draw_regions(sample, context, map(Region, _points(sample)), parse_points(answer))


def _stated_count(answer: str, context: Context) -> int | None:
    return parse_count(without_lists(answer) if context.options.reward == "points" else answer)


def _point_score(answer: str, sample: Sample, context: Context) -> float:
    frame = frame_of(context)
    found = [predicted_place(point.coordinates, frame, context) for point in parse_points(answer) or []]
    true = [true_place(point, frame, context) for point in _points(sample)]
    side = max(frame.model_size if context.training else frame.size) or 1000
    matching = match_points(found, true, context.options.point_radius * side)
    return 1.0 if sorted(found) == sorted(true) else matching.f1()  # two objects can round to one point


def _count(sample: Sample) -> int:
    label = label_of(sample)
    count = as_number(label.get("count") if isinstance(label, dict) else label)
    if count is None or count < 0 or not count.is_integer():
        raise wrong_label('a count such as 3 or {"count": 3}', label)
    return int(count)


def _points(sample: Sample) -> list[tuple[float, ...]]:
    listed = label.get("points") if isinstance(label := label_of(sample), dict) else None
    points = [as_numbers(point) or () for point in listed] if isinstance(listed, list) else []
    if len(points) != _count(sample) or any(len(point) != 2 for point in points):
        raise wrong_label('{"count": n, "points": [[x, y], ...]} with n points', sample.answer)
    return points
