"""Dynamic IoU, for the tasks whose answer is a box or a time span."""

from collections.abc import Iterable
from typing import Annotated, Any

from pydantic import PlainValidator

from mmrl import Context, Task
from mmrl_rewards.geometry import ROUNDING, Threshold, threshold_at
from mmrl_rewards.literals import as_number


def _as_threshold(value: Any) -> Threshold:
    def share(value: Any) -> float:
        if (number := as_number(value)) is None or not 0 <= number <= 1:
            raise ValueError(
                f"give 'dynamic', a number or a {{progress: threshold}} schedule, from 0 to 1, not {value!r}"
            )
        return number

    if value is None or value == "dynamic":
        return "dynamic" if value else None
    if not isinstance(value, dict):
        return share(value)
    schedule = {share(progress): share(threshold) for progress, threshold in value.items()}
    if 0 not in schedule and 1 not in schedule:
        raise ValueError("start the schedule at progress 0 (each holds from then) or end it at 1 (until then)")
    return schedule


class OverlapOptions(Task.Options):
    iou_threshold: Annotated[Any, PlainValidator(_as_threshold)] = None


def current_threshold(context: Context) -> float:
    return threshold_at(context.options.iou_threshold, context.progress) if context.training else 0.0


def overlap_parts(overlap: float, name: str, levels: Iterable[float]) -> dict[str, float]:
    return {"iou": overlap} | {f"{name}@{level}": float(overlap >= level - ROUNDING) for level in levels}
