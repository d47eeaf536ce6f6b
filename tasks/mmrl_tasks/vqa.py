"""Answer a question about an image, or about text alone."""

import re
from collections.abc import Sequence
from string import ascii_uppercase
from typing import Any, Literal, NamedTuple

from pydantic import NonNegativeFloat, PositiveFloat

from mmrl import Context, Group, Sample, Score, Task
from mmrl_rewards import (
    edit_similarity,
    extract_answer,
    format_choices,
    maths_equal,
    normalise_text,
    parse_choice,
    parse_number,
    parse_yes_no,
    rouge,
    text_equal,
)
from mmrl_tasks.common import label_error, mean_parts

_INSTRUCTIONS = {  # for each kind of answer. Only video_qa allows the last two.
    "choice": "Answer with the option's letter.",
    "yes_no": "Answer yes or no.",
    "number": "Answer with a number.",
    "math": "Put the final answer in \\boxed{}.",
    "text": "Answer with a word or a short phrase.",
    "class": "Answer with only the name of the class.",
    "regression": "Answer with a number.",
    "free_form": "Answer in a sentence.",
}
_NUMERIC = re.compile(r"[-+]?\$?(?!0\d)(?:\d+|\d{1,3}(?:,\d{3})+|(?=\.))(?:\.\d+)?(?:e[-+]?\d+)?%?")
_FORMULA = re.compile(r"\\[a-zA-Z]{2}|\w\^[\w{]|^-?\d+/\d+$|[\u221a\u03c0]|^[\d.]+\u00b0$")
_is_maths_loaded = False


class _Label(NamedTuple):
    """One accepted answer, and its kind."""

    text: str
    kind: str


class Vqa(Task):
    """Asks for a short answer. The label is text, a number, a choice's letter, or a list of accepted answers."""

    class Options(Task.Options):
        tolerance: NonNegativeFloat = 0.05  # of a number, relative: ChartQA's relaxed match
        math_timeout: PositiveFloat = 5.0
        kind: Literal["choice", "yes_no", "number", "math", "text", "class"] | None = None  # None guesses it

    def timeout(self, sample: Sample, options: Any) -> float | None:
        """Gives only maths a deadline, because a deadline moves `verify` to another process."""
        has_maths = any(label.kind == "math" for label in _labels(sample, options))
        return options.math_timeout if has_maths else None

    def __getstate__(self) -> list[dict[str, Any]]:
        return [vars(self)]  # never empty, so that `__setstate__` is called

    def __setstate__(self, state: list[dict[str, Any]]) -> None:
        """Runs as the task arrives in the process that verifies maths, before the deadline starts."""
        vars(self).update(state[0])
        _load_maths()

    def check(self, sample: Sample, context: Context) -> None:
        if sample.choices and type(sample.answer) is int and 0 <= sample.answer <= len(sample.choices):
            raise label_error("a letter, or a choice's text in quotes (a number could be its place)", sample.answer)
        for label in _labels(sample, context.options):
            if label.kind == "choice" and len(sample.choices) > len(ascii_uppercase):
                raise ValueError(
                    "there are more `choices` than letters; for a list of classes, set the option kind: class"
                )
            # A label must be right as its own answer. Maths is not tried, since there is no deadline here.
            if label.kind != "math" and not _accuracy(label.text, label, sample, context):
                if label.kind == "choice":
                    raise label_error("the letter or the text of one of `choices`", label.text)
                raise label_error(f"a {label.kind}", label.text)

    def instruction(self, sample: Sample, context: Context) -> str:
        if sample.labelled:
            kind = _labels(sample, context.options)[0].kind
        else:
            kind = context.options.kind or _guess_kind("", sample.choices)
        if kind == "choice":
            return format_choices(sample.choices) + _INSTRUCTIONS[kind]
        if sample.choices:
            return f"Choose from: {', '.join(sample.choices)}.\n{_INSTRUCTIONS[kind]}"
        return _INSTRUCTIONS[kind]

    def target(self, sample: Sample, context: Context) -> str:
        label = _labels(sample, context.options)[0]
        if label.kind == "math":
            return f"\\boxed{{{label.text}}}"
        if label.kind == "choice":
            return parse_choice(label.text, sample.choices) or label.text
        return label.text

    def verify(self, answer: str, sample: Sample, context: Context) -> Score:
        labels = _labels(sample, context.options)
        accuracies = [_accuracy(answer, label, sample, context) for label in labels]
        readable = [float(accuracy) for accuracy in accuracies if accuracy is not None]
        accuracy = max(readable, default=0.0)
        anls = accuracy if labels[0].kind == "choice" else max(_anls(answer, label.text) for label in labels)
        return Score(accuracy, {"anls": anls}, parsed=bool(readable))

    def metrics(self, groups: list[Group]) -> dict[str, float]:
        return mean_parts(groups, "anls")


def _labels(sample: Sample, options: Any) -> list[_Label]:
    """Returns the accepted answers. Raises ValueError if the row has none that can be used."""
    if not sample.labelled:
        raise ValueError("`answer` is missing")
    values = sample.answer if isinstance(sample.answer, list) else [sample.answer]
    if not values or not all(isinstance(value, str | int | float) and str(value).strip() for value in values):
        raise label_error("text, a number, a letter or a list of them", sample.answer)
    labels = []
    for value in values:
        text = str(value).strip()
        if isinstance(value, bool):
            text = "yes" if value else "no"
        elif text.startswith("\\boxed{"):
            text = extract_answer(text) or text
        labels.append(_Label(text, options.kind or _guess_kind(text, sample.choices)))
    return labels


def _guess_kind(label: str, choices: Sequence[str]) -> str:
    if choices:
        return "choice"
    if label.lower().rstrip(".") in ("yes", "no", "true", "false"):
        return "yes_no"
    if _NUMERIC.fullmatch(label) and parse_number(label) is not None:
        return "number"
    return "math" if _FORMULA.search(label) else "text"


def _accuracy(answer: str, label: _Label, sample: Sample, context: Context) -> float | None:
    """Returns the answer's accuracy against one label, or None if it cannot be read as that kind of answer."""
    if label.kind == "choice":
        letter = parse_choice(answer, sample.choices)
        return None if letter is None else letter == parse_choice(label.text, sample.choices)
    if label.kind == "yes_no":
        verdict = parse_yes_no(answer)
        return None if verdict is None else verdict == parse_yes_no(label.text)
    if label.kind in ("number", "regression"):
        return _number_accuracy(answer, label, context)
    if label.kind == "math":
        return maths_equal(answer, label.text)
    if label.kind == "free_form":
        return rouge(answer, label.text)
    return text_equal(answer, label.text, as_names=label.kind == "class")


def _number_accuracy(answer: str, label: _Label, context: Context) -> float | None:
    number = parse_number(answer)
    true = parse_number(label.text)
    if number is None or true is None:
        return None
    if label.kind == "regression":
        if true == 0:
            return float(number == 0)
        return max(0.0, 1 - abs(number - true) / abs(true))
    # Within 5% of 2019 lies a whole century. The standard metric allows that, but a reward must not.
    is_year = 1900 <= true < 2100 and true.is_integer() and "," not in label.text
    tolerance = 0 if is_year and context.training else context.options.tolerance
    return float(abs(number - true) <= abs(true) * (tolerance + 1e-12))


def _anls(answer: str, label: str) -> float:
    """Returns DocVQA's measure: the edit similarity without case, or 0 where that is no more than a half."""
    answer = normalise_text(answer, case_sensitive=False)
    label = normalise_text(label, case_sensitive=False)
    similarity = edit_similarity(answer, label)
    return similarity if similarity > 0.5 else 0.0


def _load_maths() -> None:
    """Makes a process's first comparison, which takes seconds to load SymPy and the LaTeX grammar."""
    global _is_maths_loaded  # not `functools.cache`, which cannot travel to that process from a plugin file
    if not _is_maths_loaded:
        maths_equal("\\sqrt{x^2 + 0}", "\\frac{1}{2}")
        _is_maths_loaded = True
