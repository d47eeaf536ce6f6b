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


def format_choices(choices: Sequence[str]) -> str:
    """Returns a line such as "A. a car" for each choice, lettered as `parse_choice` reads them."""
    return "".join(f"{letter}. {text}\n" for letter, text in zip(ascii_uppercase, _option_texts(choices), strict=False))


def _option_texts(choices: Sequence[str]) -> list[str]:
    """Returns the choices without the letters that some data sets put in front."""
    lettered = [re.match(rf"\(?{letter}[.):] ?", text) for letter, text in zip(ascii_uppercase, choices, strict=False)]
    if not all(lettered):
        return list(choices)
    return [text[match.end() :] for match, text in zip(lettered, choices, strict=False) if match]


def parse_choice(answer: str, choices: Sequence[str] = ()) -> str | None:
    """Returns the letter of the one option that the answer names, by letter or by text.

    Without `choices`, it accepts any letter.
    """
    answer = without_lead_in(without_latex_text(answer))
    letters = ascii_uppercase[: len(choices) or None]
    texts = dict(zip(letters, map(short_text, _option_texts(choices)), strict=False))
    leading = _LETTER_FIRST.match(answer)
    letter = leading[1].upper() if leading else "?"
    rest = answer[leading.end() :] if leading else ""
    if letter in letters and (not words(rest.strip(" .")) or short_text(rest) == texts.get(letter)):
        return letter
    whole = short_text(answer)
    named = [option for option, text in texts.items() if text == whole]
    if named or letter not in letters:
        return named[0] if len(named) == 1 else None
    # A letter and then an explanation, which must not bring in another option.
    explanation = f" {' '.join(words(rest))} ".replace(f" {' '.join(words(texts.get(letter, '')))} ", " ")
    other_letters = {lone.upper() for lone in _LONE_LETTER.findall(rest)} & set(letters) - {letter}
    other_texts = any(f" {' '.join(words(text))} " in explanation for other, text in texts.items() if other != letter)
    return None if other_letters or other_texts or _HEDGES & {*explanation.split()} else letter


def parse_yes_no(answer: str) -> bool | None:
    """Returns what the first word says, or None if a later word takes it back."""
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
