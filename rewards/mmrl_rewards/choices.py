"""Reads which option, or whether yes or no, an answer commits to."""

import re
from collections.abc import Sequence
from string import ascii_uppercase

from mmrl_rewards.text import is_refusal, short_text, without_latex_text, without_lead_in, words

_LETTER_FIRST = re.compile(r"(?:option |choice )?[(\[]?([a-z])(?:[)\].:*]++|$| - | (?=\()|\n)", re.IGNORECASE)
_YES_OR_NO = {"yes": True, "true": True, "no": False, "false": False}
_HEDGES = {"or", "maybe", "perhaps", "either"}
# A letter on its own, unless it is the article or the pronoun at the head of a phrase.
_LONE_LETTER = re.compile(r"(?<![\w'])(?!(?:[aA]|I) (?!also|too|and|or|is|as)[a-z]{2})([a-zA-Z])(?![\w'])")
_TAKEN_BACK = re.compile(r"^\W*+or\b|\b(?:maybe|perhaps|or not)\b|\b(?:yes|no)\b(?! [a-z])|\byes\b|\bor no\b")


def option_texts(choices: Sequence[str]) -> list[str]:
    """Without the letters that some data sets put in front."""
    lettered = [re.match(rf"\(?{letter}[.):] ?", text) for letter, text in zip(ascii_uppercase, choices, strict=False)]
    if not all(lettered):
        return list(choices)
    return [text[found.end() :] for found, text in zip(lettered, choices, strict=False) if found]


def parse_choice(answer: str, choices: Sequence[str] = ()) -> str | None:
    """The letter of the one option that the answer names, by letter or by text. Without `choices`, any letter."""
    answer = without_lead_in(without_latex_text(answer))
    letters = ascii_uppercase[: len(choices) or None]
    texts = dict(zip(letters, map(short_text, option_texts(choices)), strict=False))
    found = _LETTER_FIRST.match(answer)
    letter, rest = (found[1].upper(), answer[found.end() :]) if found else ("?", "")
    if letter in letters and (not words(rest.strip(" .")) or short_text(rest) == texts.get(letter)):
        return letter
    whole = short_text(answer)
    named = [each for each, text in texts.items() if text == whole]
    if named or letter not in letters:
        return named[0] if len(named) == 1 else None
    # A letter and then an explanation, which must not bring in another option.
    explanation = f" {' '.join(words(rest))} ".replace(f" {' '.join(words(texts.get(letter, '')))} ", " ")
    other_letters = {each.upper() for each in _LONE_LETTER.findall(rest)} & set(letters) - {letter}
    other_texts = any(f" {' '.join(words(text))} " in explanation for each, text in texts.items() if each != letter)
    return None if other_letters or other_texts or _HEDGES & {*explanation.split()} else letter


def parse_yes_no(answer: str) -> bool | None:
    """The first word decides, provided that no later word takes it back."""
    said = re.match(
        r"\W*+(yes|no|true|false)\b(?! one\b)(.*)", without_lead_in(without_latex_text(answer)).lower(), re.DOTALL
    )
    if not said or is_refusal(answer):
        return None
    verdict, rest = said.groups()
    others = {"true", "false"} - {verdict} if verdict in ("true", "false") else set()
    if _TAKEN_BACK.search(re.sub(rf"\b{verdict}\b", "", rest)) or others & set(words(rest)):
        return None
    return _YES_OR_NO[verdict]
