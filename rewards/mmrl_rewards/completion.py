"""Finds the answer in a completion, and judges the completion's format."""

import re

_THINK_TAG = re.compile(r"(</?think>)")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_TAGS = "<think>", "</think>", "<answer>", "</answer>"
_BOXED = "\\boxed{"


def extract_answer(completion: str, think_opened: bool | None = None) -> str | None:
    """Returns the text outside the reasoning, narrowed to its one `<answer>` block and then to its one `\\boxed{}`.

    Returns None if the reasoning is left open, or if there are several answers. `think_opened` says whether the prompt
    ended inside a `<think>` block. If it is not passed, a closing tag that comes first shows that it did.
    """
    text = _outside_reasoning(completion, think_opened)
    if text is None:
        return None
    if "<answer>" in text or "</answer>" in text:
        start = text.find("<answer>")
        end = text.find("</answer>")
        if text.count("<answer>") != 1 or text.count("</answer>") != 1 or end < start:
            return None
        text = text[start + len("<answer>") : end]
    return _inside_box(text) if _BOXED in text else text.strip()


def has_thinking_format(completion: str, think_opened: bool | None = None) -> bool:
    """Tells whether the completion is one think block and then one answer block, with only white space around them."""
    text = completion.strip()
    if think_opened or (think_opened is None and "<think>" not in text):
        text = "<think>" + text
    return (
        all(text.count(tag) == 1 for tag in _TAGS)
        and text.startswith("<think>")
        and text.partition("</think>")[2].lstrip().startswith("<answer>")
        and text.endswith("</answer>")
    )


def _outside_reasoning(completion: str, think_opened: bool | None) -> str | None:
    pieces = _THINK_TAG.split(completion)
    thinking = bool(think_opened) or pieces[1:2] == ["</think>"]
    outside = []
    for piece in pieces:
        if piece == "</think>" and not thinking:
            return None
        if piece in ("<think>", "</think>"):
            thinking = piece == "<think>"
        elif not thinking:
            outside.append(piece)
    return None if thinking else " ".join(outside)


def _inside_box(text: str) -> str | None:
    """Returns what the text's one `\\boxed{}` holds, or None if there are several or it is not closed."""
    if text.count(_BOXED) > 1:
        return None
    start = text.index(_BOXED) + len(_BOXED)
    depth = 1
    for brace in _BRACE.finditer(text, start):
        if brace[0] == "{":
            depth += 1
        elif brace[0] == "}":
            depth -= 1
        if depth == 0:
            return text[start : brace.start()].strip()
    return None
