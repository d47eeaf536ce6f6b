"""The kinds of short answer: how each is asked for, and how it is judged."""

import re
from collections.abc import Callable, Sequence
from string import ascii_uppercase
from typing import NamedTuple

from mmrl import Context, Sample
from mmrl_rewards import maths_equal, parse_choice, parse_number, parse_yes_no, rouge
from mmrl_rewards.choices import option_texts
from mmrl_rewards.text import class_name, short_text

_NUMERIC = re.compile(r"[-+]?\$?(?!0\d)(?:\d+|\d{1,3}(?:,\d{3})+|(?=\.))(?:\.\d+)?(?:e[-+]?\d+)?%?")
_FORMULA = re.compile(r"\\[a-zA-Z]{2}|\w\^[\w{]|^-?\d+/\d+$|[\u221a\u03c0]|^[\d.]+\u00b0$")


class Kind(NamedTuple):
    instruction: str
    judge: Callable[[str, str, Sample, Context], float | None]  # answer, label; None if the answer cannot be read


def guess_kind(label: str, choices: Sequence[str]) -> str:
    if choices:
        return "choice"
    if label.lower().rstrip(".") in ("yes", "no", "true", "false"):
        return "yes_no"
    if _NUMERIC.fullmatch(label) and parse_number(label) is not None:
        return "number"
    return "math" if _FORMULA.search(label) else "text"


def lettered(choices: Sequence[str]) -> str:
    return "".join(f"{letter}. {text}\n" for letter, text in zip(ascii_uppercase, option_texts(choices), strict=False))


def _choice(answer: str, label: str, sample: Sample, context: Context) -> float | None:
    letter = parse_choice(answer, sample.choices)
    return None if letter is None else letter == parse_choice(label, sample.choices)


def _yes_no(answer: str, label: str, sample: Sample, context: Context) -> float | None:
    verdict = parse_yes_no(answer)
    return None if verdict is None else verdict == parse_yes_no(label)


def _number(answer: str, label: str, sample: Sample, context: Context) -> float | None:
    number, true = parse_number(answer), parse_number(label)
    if number is None or true is None:
        return None
    # Within 5% of 2019 lies a whole century. The standard metric allows that, but a reward must not.
    is_year = context.training and 1900 <= true < 2100 and true.is_integer() and "," not in label
    return bool(abs(number - true) <= abs(true) * ((0 if is_year else context.options.tolerance) + 1e-12))


def _regression(answer: str, label: str, sample: Sample, context: Context) -> float | None:
    number, true = parse_number(answer), parse_number(label)
    if number is None or true is None:
        return None
    return max(0.0, 1 - abs(number - true) / abs(true)) if true else number == 0


KINDS = {
    "choice": Kind("Answer with the option's letter.", _choice),
    "yes_no": Kind("Answer yes or no.", _yes_no),
    "number": Kind("Answer with a number.", _number),
    "math": Kind("Put the final answer in \\boxed{}.", lambda answer, label, *_: maths_equal(answer, label)),
    "text": Kind("Answer with a word or a short phrase.", lambda a, label, *_: short_text(a) == short_text(label)),
    "class": Kind(
        "Answer with only the name of the class.",
        lambda answer, label, *_: class_name(short_text(answer)) == class_name(short_text(label)),
    ),
    "regression": Kind("Answer with a number.", _regression),
    "free_form": Kind("Answer in a sentence.", lambda answer, label, *_: rouge(answer, label)),
}
