"""Writes the completion that a model is shown: the row's own, or its task's target."""

from random import Random

from mmrl.core.errors import UserError
from mmrl.core.group import Context
from mmrl.core.sample import Sample
from mmrl.core.task import Task

_NO_THOUGHT = "\n\n"


def demonstration(
    task: Task, sample: Sample, context: Context, think_opened: bool, thought_dropout: float, rng: Random
) -> str:
    if sample.completion is None:
        return target_completion(task, sample, context, think_opened)
    if not sample.completion.strip():
        raise UserError("`completion` is empty; write one, or remove it to use the task's target")
    thought, closed, rest = sample.completion.partition("</think>")
    if not closed:
        if "<think>" in thought:
            raise UserError("`completion` leaves its <think> open; close it, and give the answer after it")
        return _joined(None, sample.completion, think_opened)
    kept = _NO_THOUGHT if rng.random() < thought_dropout else thought.lstrip().removeprefix("<think>")
    return _joined(kept, rest, think_opened)


def target_completion(task: Task, sample: Sample, context: Context, think_opened: bool) -> str:
    """In the form that the prompt asks for. A target has no reasoning, so any think block is empty."""
    if not sample.labelled:
        raise UserError("the row has neither a `completion` nor an `answer` to learn from")
    target = task.target(sample, context)
    if context.options.thinking:
        return _joined(_NO_THOUGHT, f"<answer>{target}</answer>", think_opened)
    return _joined(None, target, think_opened)


def _joined(thought: str | None, rest: str, think_opened: bool) -> str:
    if thought is None and not think_opened:
        return rest
    return f"{'' if think_opened else '<think>'}{_NO_THOUGHT if thought is None else thought}</think>{rest}"
