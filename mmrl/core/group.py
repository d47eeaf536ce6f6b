"""A prompt's completions and their scores."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from mmrl.core.frame import Frame
from mmrl.core.sample import Sample


@dataclass(frozen=True)
class Score:
    """A verifier's finding. Each of `parts` is logged by name, and has no effect on the reward."""

    accuracy: float
    parts: Mapping[str, float] = field(default_factory=dict)
    parsed: bool = True  # False withholds the format reward


@dataclass
class Completion:
    text: str
    length: int = 0  # in tokens, the end token included
    truncated: bool = False
    answer: str | None = None  # None if the text holds no single answer
    reward: float = 0.0
    accuracy: float = 0.0
    format: float = 0.0
    parsed: bool = False
    parts: dict[str, float] = field(default_factory=dict)
    error: str | None = None  # what the verifier raised, if it did
    advantage: float = 0.0
    given: bool = False  # by the row or its task, and not written by the model


@dataclass(frozen=True)
class Context:
    """What a task's hooks know beyond the sample."""

    options: Any  # an instance of the task's `Options`
    progress: float = 0.0  # the share of training steps done
    training: bool = True
    frames: Sequence[Frame] = ()  # one for each image, then one for each video
    completion: Completion | None = None  # set in `verify`


@dataclass
class Group:
    sample: Sample
    context: Context
    completions: list[Completion]
    prompt: str = ""  # as the model read it, with one placeholder for each image

    @property
    def rewards(self) -> list[float]:
        return [completion.reward for completion in self.completions]

    def _repr_html_(self) -> str:
        from mmrl.reporting.notebook import groups_html

        return groups_html([self])


def is_right(completion: Completion, group: Group) -> bool:
    return bool(completion.accuracy >= group.context.options.correct_at)
