"""A second look at a group's completions: on another view of the sample, or under another model."""

from dataclasses import dataclass
from typing import Literal

from mmrl.core.sample import Sample

ViewModel = Literal["policy", "ema", "teacher"]


@dataclass(frozen=True)
class View:
    """Asks to score each completion's tokens again, or with `continued` for a new answer after its reasoning."""

    sample: Sample | None = None  # what the model sees. By default, the group's own sample.
    model: ViewModel = "policy"  # "ema" needs `algorithm.ema`, and "teacher" needs `algorithm.teacher`
    continued: bool = False


@dataclass(frozen=True)
class ViewResult:
    """What a view has shown about one completion."""

    logprobs: tuple[float, ...] = ()  # of each of its tokens
    answer_start: int = 0  # the place among those of the first token after its reasoning
    text: str | None = None  # of a continued view: its reasoning, and then the new answer
    accuracy: float | None = None  # of that new answer. It is None if there was no reasoning, or no score.
    answer_end: int | None = None  # the place after its answer's last token, so before `</answer>` and the end token
