"""Symbolic equality, through math-verify."""

import logging
import re
from typing import Any

from mmrl_rewards.text import without_lead_in

_LONGEST = 1000
_HEDGE = re.compile(r"\b(?:or|not|maybe)\b")
_FORMULA = re.compile(r"\$\$?([^$]++)\$\$?|\\[(\[](.+?)\\[)\]]", re.DOTALL)


def maths_equal(answer: str, label: str) -> bool | None:
    """Tells whether two formulas are equal, or returns None if the answer is not one formula.

    It can take for ever, as on 9^{9^{9^9}}, so call it under a deadline. The first call takes seconds, to load SymPy.
    """
    import math_verify

    if answer.strip() == label.strip():
        return True
    # math-verify reads past an "or", and takes the end of a chain of equations whether or not the chain is true.
    hedged = len(_HEDGE.findall(answer)) > len(_HEDGE.findall(label)) or answer.count("=") > max(1, label.count("="))
    if hedged or len(answer) > _LONGEST:
        return None
    parsed = _parse(answer)
    if not parsed:
        return None
    # Its own time limits use signals, which work only in the main thread and cannot stop native code.
    return bool(math_verify.verify(_parse(label), parsed, timeout_seconds=None))


def _parse(text: str) -> Any:
    import math_verify

    logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its time limits are off
    text = without_lead_in(text).rstrip(". ").replace("\u00b0", "^\\circ").replace("\u03c0", "\\pi ")
    text = re.sub(r"\u221a(\d++|\w|\([^()]*+\))", r"\\sqrt{\1}", text)
    formulas = _FORMULA.findall(text)
    if formulas:
        if len(formulas) > 1 or re.search(r"\d", _FORMULA.sub("", text)):
            return []
        text = "".join(formulas[0])
    if not _balanced(text):  # a stray brace would close the box below, and hide what follows
        return []
    latex = [math_verify.LatexExtractionConfig(boxed_match_priority=0)]
    return math_verify.parse(
        f"\\boxed{{{text}}}", latex, fallback_mode="no_fallback", extraction_mode="first_match", parsing_timeout=None
    )


def _balanced(text: str) -> bool:
    depth = 0
    for character in text:
        if character == "{":
            depth += 1
        elif character == "}":
            depth -= 1
        if depth < 0:
            return False
    return depth == 0
