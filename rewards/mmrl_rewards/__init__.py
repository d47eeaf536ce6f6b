"""Answer parsers and verifiers as pure functions. They need neither torch nor the rest of mmrl."""

from mmrl_rewards.completion import extract_answer, has_thinking_format
from mmrl_rewards.geometry import box_iou, threshold_at
from mmrl_rewards.numbers import parse_count, parse_number
from mmrl_rewards.regions import Region, parse_boxes, parse_points

__all__ = [
    "Region",
    "box_iou",
    "extract_answer",
    "has_thinking_format",
    "parse_boxes",
    "parse_count",
    "parse_number",
    "parse_points",
    "threshold_at",
]
