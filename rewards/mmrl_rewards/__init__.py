"""Answer parsers and verifiers as pure functions. They need neither torch nor the rest of mmrl.

The names in `__all__` are the public API. The modules that define them are private.
"""

from mmrl_rewards.actions import Action, parse_action
from mmrl_rewards.checks import check_box_verifier, check_verifier
from mmrl_rewards.choices import format_choices, parse_choice, parse_yes_no
from mmrl_rewards.completion import extract_answer, has_thinking_format
from mmrl_rewards.data import parse_data
from mmrl_rewards.detection import Detections, Matching, match_items, match_points
from mmrl_rewards.final import final_answer
from mmrl_rewards.geometry import apply_threshold, box_iou, span_iou, threshold_at
from mmrl_rewards.literals import as_number, as_numbers, parse_literals
from mmrl_rewards.maths import maths_equal, parse_formula
from mmrl_rewards.numbers import Quantity, parse_count, parse_number, parse_quantity
from mmrl_rewards.outlines import keypoint_similarity, polygon_iou, rotated_corners
from mmrl_rewards.regions import Region, parse_boxes, parse_points
from mmrl_rewards.sequences import parse_permutation, parse_span
from mmrl_rewards.text import edit_similarity, normalise_name, normalise_text, parse_phrase, rouge, text_equal, word_f1

__all__ = [
    "Action",
    "Detections",
    "Matching",
    "Quantity",
    "Region",
    "apply_threshold",
    "as_number",
    "as_numbers",
    "box_iou",
    "check_box_verifier",
    "check_verifier",
    "edit_similarity",
    "extract_answer",
    "final_answer",
    "format_choices",
    "has_thinking_format",
    "keypoint_similarity",
    "match_items",
    "match_points",
    "maths_equal",
    "normalise_name",
    "normalise_text",
    "parse_action",
    "parse_boxes",
    "parse_choice",
    "parse_count",
    "parse_data",
    "parse_formula",
    "parse_literals",
    "parse_number",
    "parse_permutation",
    "parse_phrase",
    "parse_points",
    "parse_quantity",
    "parse_span",
    "parse_yes_no",
    "polygon_iou",
    "rotated_corners",
    "rouge",
    "span_iou",
    "text_equal",
    "threshold_at",
    "word_f1",
]
