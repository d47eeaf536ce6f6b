"""Reads the one number in an answer, in digits or in English words."""

import re
from collections.abc import Iterator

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
    r"|\b(?:none\b|(?:are|is|see|has|shows|contains) no\b(?! (?:way|idea))|^no [a-z]++(?<!idea)(?<!clue))"
)
_VAGUE = re.compile(
    r"\b(?:or|not|between|at (?:least|most)|up to|(?:more|less|fewer|greater) than)\b|n't\b|[\u2264\u2265]"
    r"|\b(?:over|under|above|below) \d|(?<![\w|])[<>]=? ?\d|\d\+"
)


def parse_number(answer: str) -> float | None:
    """The one value that the answer states. None if it states none or several, or only a bound."""
    text = answer.lower().replace("\u2212", "-").strip()
    if fraction := re.fullmatch(r"(-?\d{1,9}) ?/ ?([1-9]\d{0,8})\.?", text):
        return int(fraction[1]) / int(fraction[2])
    found = None
    for value in _values(text):
        if found not in (None, value) or abs(value) > 1e100:
            return None
        found = value
    return None if found is None or _VAGUE.search(text) else found


def parse_count(answer: str) -> int | None:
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
