"""Takes a completion apart by its tags and boxes, and judges its format."""

import re
from typing import NamedTuple

THINK_TAGS = ("think", "thinking")
BOXED = "\\boxed{"
_THINK_TAG = re.compile(r"(</?think(?:ing)?>)")
_ANSWER_TAG = re.compile(r"</?answer>")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)


class Enclosed(NamedTuple):
    """What an answer block or a box holds, and where the whole of it lies in the text."""

    content: str
    start: int
    end: int


def extract_answer(completion: str, think_opened: bool | None = None) -> str | None:
    """Returns the text outside the reasoning, narrowed to its `<answer>` block and then to its `\\boxed{}`.

    Returns None if the reasoning is left open, or if two blocks or two boxes differ. `think_opened` says whether the
    prompt ended inside a `<think>` block. If it is not passed, a closing tag that comes first shows that it did.
    """
    text = outside_reasoning(completion, think_opened)
    for find in (answer_blocks, boxes):
        if text is None:
            return None
        found = find(text)
        if found is None:
            return None
        contents = {enclosed.content for enclosed in found} or {text.strip()}
        text = contents.pop() if len(contents) == 1 else None
    return text


def has_thinking_format(completion: str, think_opened: bool | None = None, *, tag: str | None = None) -> bool:
    """Tells whether the completion is one think block and then one answer block, with only white space around them.

    Tags that the reasoning only quotes do not count. `tag` is the name that the think block must have. By default it
    may be `think` or `thinking`.
    """
    if tag is None:
        return any(has_thinking_format(completion, think_opened, tag=name) for name in THINK_TAGS)
    opening = f"<{tag}>"
    closing = f"</{tag}>"
    text = completion.strip()
    if think_opened or (think_opened is None and text.count(closing) > text.count(opening)):
        text = opening + text
    outside = _outside_blocks(text, think_opened=False)
    if not text.startswith(opening) or outside is None or len(outside) != 2 or not text.endswith(closing + outside[1]):
        return False
    answer = outside[1].lstrip()
    return len(_ANSWER_TAG.findall(answer)) == 2 and answer.startswith("<answer>") and answer.endswith("</answer>")


def outside_reasoning(completion: str, think_opened: bool | None) -> str | None:
    """Returns the completion without its think blocks, or None if one is left open."""
    outside = _outside_blocks(completion, think_opened)
    return None if outside is None else " ".join(outside)


def split_reasoning(completion: str) -> list[str]:
    """Returns what stands before and after the end of the reasoning, or only the completion if it has no such end."""
    ends = [tag for tag in _THINK_TAG.finditer(completion) if tag[0].startswith("</")]
    return [completion[: ends[-1].start()], completion[ends[-1].end() :]] if ends else [completion]


def _outside_blocks(completion: str, think_opened: bool | None) -> list[str] | None:
    """Returns the text before, between and after the think blocks.

    A model may quote the tags while it reasons. A pair inside a block is a quotation, unless nothing else would close
    the block. And a closing tag that closes nothing shows that the first block has lasted until here.
    """
    pieces = _THINK_TAG.split(completion)
    closes_first = len(pieces) > 1 and pieces[1].startswith("</")
    open_block = None  # the name of the block that is open
    if closes_first:
        open_block = pieces[1].strip("</>")
    elif think_opened:
        open_block = "think"
    outside = [] if open_block else [pieces[0]]
    before_first_block = 0 if think_opened is None else len(outside)
    tags = pieces[1::2]
    last_places = {tag: place for place, tag in enumerate(tags)}
    is_quoting = False
    for place, (tag, text) in enumerate(zip(tags, pieces[2::2], strict=True)):
        name = tag.strip("</>")
        if not tag.startswith("</"):
            is_quoting = open_block is not None
            open_block = open_block or name
        elif is_quoting and place < last_places[tag]:
            is_quoting = False
        elif open_block is None:
            del outside[before_first_block:]
        elif open_block == name:
            open_block = None
        if open_block is None:
            outside.append(text)
    return None if open_block else outside


def answer_blocks(text: str) -> list[Enclosed] | None:
    """Returns the text's `<answer>` blocks, or None if their tags do not pair up."""
    tags = list(_ANSWER_TAG.finditer(text))
    if [tag[0] for tag in tags] != ["<answer>", "</answer>"] * (len(tags) // 2):
        return None
    return [
        Enclosed(text[opening.end() : closing.start()].strip(), opening.start(), closing.end())
        for opening, closing in zip(tags[::2], tags[1::2], strict=True)
    ]


def boxes(text: str) -> list[Enclosed] | None:
    """Returns the text's outermost `\\boxed{}`s, or None if one is not closed."""
    found = []
    start = text.find(BOXED)
    while start >= 0:
        inside = start + len(BOXED)
        closing = _closing_brace(text, inside)
        if closing is None:
            return None
        found.append(Enclosed(text[inside:closing].strip(), start, closing + 1))
        start = text.find(BOXED, closing)
    return found


def _closing_brace(text: str, inside: int) -> int | None:
    depth = 1
    for brace in _BRACE.finditer(text, inside):
        if brace[0] == "{":
            depth += 1
        elif brace[0] == "}":
            depth -= 1
        if depth == 0:
            return brace.start()
    return None
