"""Reads the one number in an answer, in digits or in English words."""

import re
from collections.abc import Iterator

from mmrl_rewards.text import is_refusal, without_latex_text

_SMALL = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen "
    "eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_WORDS = {word: value for value, word in enumerate(_SMALL.split())}
_WORDS |= {word: 10 * tens for tens, word in enumerate(_TENS.split(), start=2)}
_UNITS = "|".join(_SMALL.split()[1:10])
_BELOW_100 = rf"(?:(?:{_TENS.replace(' ', '|')})(?:[ -](?:{_UNITS}))?|{_SMALL.replace(' ', '|')})\b"
_BELOW_1000 = rf"(?:(?:a|{_UNITS}) hundred\b(?: (?:and )?{_BELOW_100})?|{_BELOW_100})"
_NUMBER = re.compile(
    r"(?P<digits>(?:(?<![\w)])-\$?)?(?:\d{1,3}(?:,\d{3}){1,6}(?!\d)|\d++|(?<![\w.])(?=\.\d))(?:\.\d++)?(?:e[-+]?\d++)?)"
    rf"|\b(?P<words>(?:a|{_BELOW_1000}) thousand\b(?: (?:and )?{_BELOW_1000})?|{_BELOW_1000})"
    r"|\b(?:none\b|(?:are|is|see|has|shows|contains) no\b|^no [a-z]++)"
)
_VAGUE = re.compile(
    r"\b(?:not|maybe|perhaps|between|at (?:least|most)|up to|(?:more|less|fewer|greater) than)\b|n't\b|[\u2264\u2265]"
    rf"|(?:\d|\b{_BELOW_100}),? or\b|\bor (?:\d|{_BELOW_100}|(?:more|less|fewer|so|no)\b)"
    rf"|\b(?:over|under|above|below) (?:\d|{_BELOW_100})|(?<![\w|])[<>]=? ?\d|\d\+"
)
# What makes a number part of a larger quantity, as in "2\pi" or "3 million".
_ARITHMETIC = re.compile(
    r"[\\^\u221a\u03c0\u00b2\u00b3\u00bd]|\d ?[-+*/x\u00d7] ?\d|\b(?:pi|sqrt|half|dozen|[mb]illion)\b"
)
_SPELLINGS = [
    (re.compile(r"\\[dt]?frac\{(\d{1,9})\}\{(\d{1,9})\}"), r"\1/\2"),
    (re.compile(r"\{,\}"), ","),
    (re.compile(r"\^\{?\\circ\}?|\\(?=[%$])|\\[ ,!()\[\]]"), ""),
    (re.compile(r"[\u2212\u2013]|\b(?:negative|minus) (?=\d)"), "-"),
    (
        re.compile(
            r"(?:(?<=\bno)|(?<=\bthe)|(?<=\bother)|(?<=\beach)|(?<=\bwhich)) one\b"
            r"|(?<=[.,;] )one(?= (?:is|of|has|on|in)\b)"
        ),
        " it",
    ),
]


def parse_number(answer: str) -> float | None:
    """Returns the one value that the answer states, or None if it states none, several or only a bound."""
    text = without_latex_text(answer).lower().strip()
    for spelling, plain in _SPELLINGS:
        text = spelling.sub(plain, text)
    fraction = re.fullmatch(r"\$?(-?\d{1,9}) ?/ ?([1-9]\d{0,8})\$?\.?", text)
    if fraction:
        return int(fraction[1]) / int(fraction[2])
    number = None
    for value in _values(text):
        if number not in (None, value) or abs(value) > 1e100:
            return None
        number = value
    unclear = (
        _VAGUE.search(text)
        or _ARITHMETIC.search(text)
        or is_refusal(text)
        or re.search(r"(?:negative|minus) [a-z]", text)
    )
    return None if unclear else number


def parse_count(answer: str) -> int | None:
    """As `parse_number`, for a whole number of 0 or more."""
    number = parse_number(answer)
    return int(number) if number is not None and number >= 0 and number.is_integer() else None


def _values(text: str) -> Iterator[float]:
    for match in _NUMBER.finditer(text):
        if match["digits"]:
            yield float(match["digits"].replace(",", "").replace("$", ""))
        else:
            yield float(_spelled(match["words"] or "zero"))


def _spelled(words: str) -> int:
    thousands = rest = 0
    for word in words.replace("-", " ").split():
        if word == "thousand":
            thousands, rest = 1000 * max(rest, 1), 0
        elif word == "hundred":
            rest = 100 * max(rest, 1)
        else:
            rest += _WORDS.get(word, 0)
    return thousands + rest
