"""Answer parsers and verifiers as pure functions. They need neither torch nor the rest of mmrl."""

from mmrl_rewards.checks import check_box_verifier, check_verifier
from mmrl_rewards.choices import parse_choice, parse_yes_no
from mmrl_rewards.completion import extract_answer, has_thinking_format
from mmrl_rewards.detection import Detections
from mmrl_rewards.geometry import box_iou, span_iou, threshold_at
from mmrl_rewards.maths import maths_equal
from mmrl_rewards.numbers import parse_count, parse_number
from mmrl_rewards.regions import Region, parse_boxes, parse_points
from mmrl_rewards.sequences import parse_permutation, parse_span
from mmrl_rewards.text import edit_similarity, rouge, word_f1

__all__ = [
    "Detections",
    "Region",
    "box_iou",
    "check_box_verifier",
    "check_verifier",
    "edit_similarity",
    "extract_answer",
    "has_thinking_format",
    "maths_equal",
    "parse_boxes",
    "parse_choice",
    "parse_count",
    "parse_number",
    "parse_permutation",
    "parse_points",
    "parse_span",
    "parse_yes_no",
    "rouge",
    "span_iou",
    "threshold_at",
    "word_f1",
]
