"""Describe an image so well that a model which sees only the description can answer questions about it (CapRL)."""

import asyncio
from dataclasses import replace
from functools import partial
from random import Random
from statistics import fmean
from typing import NamedTuple

from pydantic import PositiveInt, field_validator

from mmrl import Context, Judge, Message, Move, Sample, Score, Task
from mmrl_rewards import format_choices, parse_choice, rouge
from mmrl_tasks.common import label_error, read_label

_CANNOT_TELL = "The description does not say."
_LABEL_FORM = 'a list of {"question": "...", "choices": ["...", "..."], "answer": "B"}, or a caption'


class _Question(NamedTuple):
    text: str
    choices: list[str]  # without their letters
    right_choice: str


class Caption(Task):
    """Asks for a description. The label is a list of multiple-choice questions about the image, or a caption."""

    class Options(Task.Options):
        judge: Judge | None = None  # the text-only model that answers the questions
        questions: PositiveInt = 8  # the most that are asked in training

        @field_validator("judge")
        @classmethod
        def _refuse_unused_settings(cls, judge: Judge | None) -> Judge | None:
            if judge and (judge.prompt is not None or judge.images):
                raise ValueError("remove `prompt` and `images`, since this judge only answers questions from the text")
            return judge

    def check(self, sample: Sample, context: Context) -> None:
        if _caption(sample) is None and _questions(sample) and context.options.judge is None:
            raise ValueError("questions need the option `judge` in the config, with at least its `url` and `model`")

    def move_label(self, sample: Sample, move: Move, context: Context) -> Sample | None:
        """A crop may cut off what the label speaks of."""
        return None if move.kind == "crop" else sample

    def prompt(self, sample: Sample, context: Context) -> str | list[Message]:
        return super().prompt(sample, context) or "Describe this image in detail."

    def target(self, sample: Sample, context: Context) -> str:
        return _caption(sample) or " ".join(
            f"{question.text} {question.right_choice}." for question in _questions(sample)
        )

    def parse(self, answer: str, sample: Sample, context: Context) -> str:
        if not any(character.isalnum() for character in answer):
            raise ValueError("the description has no words")
        self.check(replace(sample, answer=answer), context)
        return answer

    async def verify(self, answer: str, sample: Sample, context: Context) -> Score | None:
        if not answer:
            return Score(0.0, parsed=False)
        caption = _caption(sample)
        if caption is not None:
            return Score(rouge(answer, caption))
        # A group's captions get the same questions, with their choices in the same order, so that only they differ.
        rng = Random(f"{sample.id} {context.progress if context.training else 1}")
        questions = _questions(sample)
        if context.training:
            questions = rng.sample(questions, min(len(questions), context.options.questions))
        shuffled = [
            question._replace(choices=rng.sample(question.choices, len(question.choices))) for question in questions
        ]
        results = await asyncio.gather(
            *(_is_answered(question, answer, context.options.judge) for question in shuffled)
        )
        return None if None in results else Score(fmean(map(bool, results)))


async def _is_answered(question: _Question, caption: str, judge: Judge) -> bool | None:
    choices = [*question.choices, _CANNOT_TELL]
    text = (
        f"Here is a description of an image: {judge.quote(caption)}\n\nAnswer this question from the description "
        f"alone: {judge.quote(question.text)}\n{format_choices(choices)}Reply with the option's letter only."
    )
    letter = await judge.ask(text, partial(parse_choice, choices=choices))
    return None if letter is None else choices[ord(letter) - ord("A")] == question.right_choice


def _caption(sample: Sample) -> str | None:
    """Returns the label if it is a caption, which a description is compared with word by word."""
    label = read_label(sample)
    is_a_broken_list = isinstance(label, str) and label.lstrip().startswith("[{")
    return label if isinstance(label, str) and label.strip() and not is_a_broken_list else None


def _questions(sample: Sample) -> list[_Question]:
    """Returns the label's questions. Raises ValueError if it is not a list of them."""
    label = read_label(sample)
    if not isinstance(label, list) or not label:
        raise label_error(_LABEL_FORM, label)
    questions = []
    for item in label:
        if not isinstance(item, dict) or not isinstance(item.get("choices"), list) or not item.get("question"):
            raise label_error(_LABEL_FORM, item)
        written = [" ".join(str(choice).split()) for choice in item["choices"]]
        letter = parse_choice(str(item.get("answer")), written)
        if letter is None or not 2 <= len(written) <= 25:
            raise label_error("questions that each have 2 to 25 choices, and the letter of one", item)
        choices = [line[len("A. ") :] for line in format_choices(written).splitlines()]
        questions.append(_Question(str(item["question"]), choices, choices[ord(letter) - ord("A")]))
    return questions
