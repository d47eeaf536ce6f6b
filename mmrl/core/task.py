"""The base class of task plugins."""

import json
import typing
from collections.abc import Awaitable
from random import Random
from typing import Any, Self

from PIL.Image import Image
from pydantic import BaseModel, Field, NonNegativeFloat, create_model, field_validator, model_validator

from mmrl.core.group import Context, Group, Score
from mmrl.core.sample import Message, Sample
from mmrl.core.section import Section


class Task:
    """Only `verify` is required. The engine adds the thinking instruction, finds the answer and scores the format."""

    class Options(Section):
        thinking: bool = False
        accuracy_weight: NonNegativeFloat = 1.0
        format_weight: NonNegativeFloat = 0.1
        correct_at: float = Field(default=0.5, gt=0, le=1)  # the accuracy that metrics count as right
        prompts: tuple[str, ...] = ()  # wordings around `{question}`: training draws one, evaluation takes the first
        instruction: str | None = None  # replaces the task's own

        @field_validator("prompts")
        @classmethod
        def _keep_the_question(cls, prompts: tuple[str, ...]) -> tuple[str, ...]:
            if missing := [prompt for prompt in prompts if "{question}" not in prompt]:
                raise ValueError(f"{missing[0]!r} must contain {{question}}")
            return prompts

        @model_validator(mode="after")
        def _reward_something(self) -> Self:
            if self.accuracy_weight + self.format_weight == 0:
                raise ValueError("accuracy_weight and format_weight cannot both be 0")
            return self

    # Seconds, or a method `(sample, options)` that gives them for each row. With a timeout, `verify` runs on a copy
    # of the task in a process that can be killed.
    timeout: Any = None

    def __init_subclass__(cls) -> None:
        own: Any = cls.Options
        if not issubclass(own, Task.Options):
            cls.Options = _with_common_options(own)  # type: ignore[misc,assignment]

    def check(self, sample: Sample, context: Context) -> None:
        """Raises ValueError if the row cannot be used.

        It runs before the media is opened, when `context.frames` is empty, and again on the prepared sample.
        """

    def prepare(self, sample: Sample, rng: Random) -> Sample:
        """Makes a problem from the sample's media. Its options are `self.Options(**sample.verifier)`."""
        return sample

    def prompt(self, sample: Sample, context: Context) -> str | list[Message]:
        return list(sample.messages) or sample.question

    def instruction(self, sample: Sample, context: Context) -> str:
        """How to write the answer. It follows the prompt."""
        return ""

    def verify(self, answer: str, sample: Sample, context: Context) -> float | Score | Awaitable[float | Score]:
        """The answer's accuracy, from 0 to 1."""
        raise NotImplementedError

    def target(self, sample: Sample, context: Context) -> str:
        """The ideal answer."""
        return sample.answer if isinstance(sample.answer, str) else json.dumps(sample.answer, ensure_ascii=False)

    def score_batch(self, groups: list[Group]) -> list[Group]:
        """May change rewards. Gets all of this task's groups in a training step, and returns them in order."""
        return groups

    def metrics(self, groups: list[Group]) -> dict[str, float]:
        """Figures for a whole evaluation source, beyond the means of accuracy and its parts."""
        return {}

    def draw(self, sample: Sample, answer: str, context: Context) -> Image | tuple[str, str] | None:
        """A picture of the answer beside the label, or those two as texts, which are shown as a diff."""
        return None

    def state(self) -> Any:
        """What the task has learned so far, such as a curriculum's level, as JSON values. Checkpoints hold it."""
        return None

    def restore(self, state: Any) -> None:
        """Takes back what `state` gave, when a run resumes or a step is dropped."""


def makes_problems(task: Task) -> bool:
    """Whether what the model sees, and its label, can differ from the row's."""
    return type(task).prepare is not Task.prepare


def timeout_for(task: Task, sample: Sample, options: Any) -> Any:
    return task.timeout(sample, options) if callable(task.timeout) else task.timeout


def _with_common_options(own: Any) -> type[BaseModel]:
    """Lets `Options` be a plain class, a dataclass or any pydantic model."""
    if issubclass(own, BaseModel):
        return create_model("Options", __base__=(own, Task.Options), __module__=own.__module__)
    fields: dict[str, Any] = {
        name: (hint, getattr(own, name, ...)) for name, hint in typing.get_type_hints(own).items()
    }
    for name, declared in getattr(own, "__dataclass_fields__", {}).items():
        fields[name] = fields[name][0], declared
    for name in vars(own).keys() & Task.Options.model_fields.keys() - fields.keys():
        fields[name] = Task.Options.model_fields[name].annotation, getattr(own, name)
    return create_model("Options", __base__=Task.Options, __module__=own.__module__, **fields)
