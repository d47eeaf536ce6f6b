"""Reads one action on a screen."""

from typing import NamedTuple

from mmrl_rewards.literals import as_numbers, parse_literals
from mmrl_rewards.text import class_name


class Action(NamedTuple):
    name: str
    point: tuple[float, ...] | None
    text: str | None


def parse_action(answer: str) -> Action | None:
    """From `{"action": ..., "point": [x, y], "text": ...}`, alone or as the only item of a list."""
    value = parse_literals(answer)
    while isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, dict) and "action" not in value:
        value = value.get("arguments")  # Qwen's tool call
    if not isinstance(value, dict) or not isinstance(name := value.get("action"), str):
        return None
    points = [as_numbers(value[key]) for key in ("point", "point_2d", "coordinate") if value.get(key) is not None]
    texts = [value[key] for key in ("text", "input_text") if value.get(key) is not None]
    if len(points) > 1 or len(texts) > 1 or any(len(point or ()) != 2 for point in points):
        return None
    if texts and not isinstance(texts[0], str | int | float):
        return None
    return Action(class_name(name), points[0] if points else None, str(texts[0]) if texts else None)
