"""Reads an answer that is one list or one mapping."""

from typing import Any

from mmrl_rewards.decoration import plain_characters, strip_fences
from mmrl_rewards.literals import find_literals
from mmrl_rewards.prose import leads_up, leaves_standing


def parse_data(answer: str) -> list[Any] | dict[str, Any] | None:
    """Returns the one list or mapping that the text affirms, or None if it has none, has two or disowns it.

    A mapping may have a key `answer` of its own, so this does not look for the final answer. Pass it to `final_answer`.
    """
    text = strip_fences(answer)
    found = find_literals(text)
    if not found or any(literal.value != found[0].value for literal in found):
        return None
    # The characters inside the data stay as they are, since a field may be text to copy.
    before = plain_characters(text[: found[0].start])
    after = plain_characters(text[found[-1].end :])
    is_affirmed = leads_up(before) and leaves_standing(after)
    value: list[Any] | dict[str, Any] = found[0].value
    return value if is_affirmed else None
