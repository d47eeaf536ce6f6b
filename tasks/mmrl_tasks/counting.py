"""How many objects are there?"""

import json
import re
from statistics import fmean
from typing import Literal

from PIL.Image import Image
from pydantic import Field

from mmrl import Context, Group, Sample, Score, Task
from mmrl_rewards import Region, as_number, as_numbers, match_points, parse_count, parse_points
from mmrl_tasks.common import (
    answer_for_scoring,
    check_inside_image,
    coordinate_units,
    draw_regions,
    image_frame,
    label_error,
    label_for_scoring,
    read_label,
)

_POINT_AS_ATTRIBUTES = re.compile(r'\bx(\d{0,3})="[\d.]{1,12}" y\1="[\d.]{1,12}"')  # Qwen2.5-VL's x1="10" y1="20"
_POINT_AS_PAIR = re.compile(r"[\[(]\s*+[-\d.]++\s*+,\s*+[-\d.]++\s*+[\])]")  # [10, 20] or (10, 20)


class Counting(Task):
    """Asks for a count. The label is a number, or `{"count": n, "points": [[x, y], ...]}`."""

    class Options(Task.Options):
        reward: Literal["exact", "distance", "points"] = "exact"
        point_radius: float = Field(default=0.05, gt=0)  # as a share of the image's longer side
        correct_at: float = Field(default=1.0, gt=0, le=1)

    def check(self, sample: Sample, context: Context) -> None:
        _true_count(sample)
        if context.options.reward == "points":
            check_inside_image(_true_points(sample), context)

    def instruction(self, sample: Sample, context: Context) -> str:
        if context.options.reward == "points":
            return f'Point to each, then count: {{"points": [[x, y], ...], "count": n}}, {coordinate_units(context)}.'
        return "Answer with a number."

    def target(self, sample: Sample, context: Context) -> str:
        if context.options.reward == "points":
            points = [image_frame(context).label(point) for point in _true_points(sample)]
            return json.dumps({"points": points, "count": _true_count(sample)})
        return str(_true_count(sample))

    def verify(self, answer: str, sample: Sample, context: Context) -> Score:
        count = _stated_count(answer, context)
        true_count = _true_count(sample)
        if count is None:
            return Score(0.0, {"exact": 0.0}, parsed=False)
        exact = float(count == true_count)
        parts = {"exact": exact}
        if context.options.reward == "distance":
            parts["closeness"] = max(0.0, 1 - abs(count - true_count) / max(true_count, 1))
            graded = parts["closeness"]
        elif context.options.reward == "points":
            parts["points"] = _point_f1(answer, sample, context)
            graded = fmean([exact, parts["points"]])
        else:
            graded = exact
        return Score(graded if context.training else exact, parts)

    def metrics(self, groups: list[Group]) -> dict[str, float]:
        """Returns the mean absolute error. An answer that cannot be read is taken as a count of 0."""
        errors = []
        for group in groups:
            for completion in group.completions:
                count = _stated_count(completion.answer or "", group.context) or 0
                errors.append(abs(count - _true_count(group.sample)))
        return {"mae": fmean(errors)}

    def draw(self, sample: Sample, answer: str, context: Context) -> Image | None:
        if context.options.reward != "points":
            return None
        true = [Region(point) for point in _true_points(sample)]
        return draw_regions(sample, context, true, parse_points(answer))


def _stated_count(answer: str, context: Context) -> int | None:
    """Returns the count in the answer. Where points are asked for, their coordinates are not taken for counts."""
    if context.options.reward == "points":
        answer = _POINT_AS_ATTRIBUTES.sub(" ", answer)
        answer = _POINT_AS_PAIR.sub(" ", answer)
        answer = answer.replace("point_2d", "")
    return parse_count(answer)


def _point_f1(answer: str, sample: Sample, context: Context) -> float:
    """Returns an F1 of the answer's points, in which a match is worth less the further it is from its object."""
    predicted = [answer_for_scoring(point.coordinates, context) for point in parse_points(answer) or []]
    true = [label_for_scoring(point, context) for point in _true_points(sample)]
    if sorted(predicted) == sorted(true):  # two objects can round to one point, and a copy would not match
        return 1.0
    frame = image_frame(context)
    size = frame.model_size if context.training else frame.size
    longer_side = max(size) or 1000  # the size is unknown for a row without its image
    return match_points(predicted, true, context.options.point_radius * longer_side).f1()


def _true_count(sample: Sample) -> int:
    """Returns the label's count. Raises ValueError if it has none."""
    label = read_label(sample)
    count = as_number(label.get("count") if isinstance(label, dict) else label)
    if count is None or count < 0 or not count.is_integer():
        raise label_error('a count such as 3 or {"count": 3}', label)
    return int(count)


def _true_points(sample: Sample) -> list[tuple[float, ...]]:
    """Returns the label's points. Raises ValueError unless there is one for each object."""
    label = read_label(sample)
    points = []
    if isinstance(label, dict) and isinstance(label.get("points"), list):
        points = [as_numbers(point) or () for point in label["points"]]
    if len(points) != _true_count(sample) or any(len(point) != 2 for point in points):
        raise label_error('{"count": n, "points": [[x, y], ...]} with n points', sample.answer)
    return points
