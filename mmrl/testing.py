"""Tries a task on strings, with no model: the checks that the built-in tasks pass."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from random import Random
from typing import Any

from mmrl.config.validation import validate
from mmrl.core.frame import Frame
from mmrl.core.group import Completion, Context, Group
from mmrl.core.registry import TASKS
from mmrl.core.sample import Sample
from mmrl.core.task import Task
from mmrl.data.images import load_image
from mmrl.scoring.scorer import Scorer
from mmrl_rewards import check_verifier, extract_answer

__all__ = ["check_task", "score"]

TaskLike = str | type[Task] | Task


def score(task: TaskLike, completion: str, sample: Sample, progress: float = 0.0, **options: Any) -> Completion:
    """Scores a whole completion as training would, with coordinates in the image's own pixels."""
    task, sample, settings = _set_up(task, sample, options)
    context = Context(settings, progress, True, next(_frames(sample)))
    return _scoring(Scorer({sample.task: task}, stop_on_errors=False), sample, context)(completion)


def check_task(task: TaskLike, samples: Iterable[Sample], hedges: Iterable[str] = (), **options: Any) -> None:
    """Raises AssertionError unless these hold for each sample, in every model family's coordinates.

    The task's `target` scores 1. Any text scores from 0 to 1, and none makes the verifier raise. Each of `hedges`
    scores 0, and so does the target given twice, or only in the reasoning.
    """
    hedges, checked, scorer = list(hedges), 0, None
    for checked, given in enumerate(samples, start=1):
        task, sample, settings = _set_up(task, given, options)
        scorer = scorer or Scorer({sample.task: task}, stop_on_errors=False)
        sample = replace(task.prepare(sample, Random(checked)), task=sample.task)
        for frames in _frames(sample):
            context = Context(settings, 1.0, True, frames)
            target = task.target(sample, context)
            cheats = [f"<answer>{target}</answer>" * 2, f"<think>{target}"]
            cheats += [f"<think>{target}</think>"] * bool(extract_answer(target))
            check_verifier(_accuracy(_scoring(scorer, sample, context)), target, [*hedges, *cheats], count=40)
    if not checked:
        raise AssertionError("there were no samples to check")


def _set_up(task: TaskLike, sample: Sample, options: dict[str, Any]) -> tuple[Task, Sample, Any]:
    task = TASKS.get(task) if isinstance(task, str) else task
    task = task() if isinstance(task, type) else task
    given = options | dict(sample.verifier)
    settings = validate(task.Options, given)
    task.check(sample, Context(settings))
    images = [load_image(image) for image in sample.images]
    return task, replace(sample, task=type(task).__name__, images=images, verifier=given), settings


def _frames(sample: Sample) -> Iterator[list[Frame]]:
    """The image's own pixels, pixels after shrinking to multiples of 28 (Qwen2.5-VL), and 0 to 1000 (the others)."""
    sizes = [load_image(image).size for image in sample.images]
    videos = [Frame(duration=video.duration()) for video in sample.videos]
    yield [Frame.of(size, size) for size in sizes] + videos
    if sizes:
        yield [Frame.of((w, h), (max(1, w // 40) * 28, max(1, h // 40) * 28)) for w, h in sizes] + videos
        yield [Frame.of(size, None) for size in sizes] + videos


def _scoring(scorer: Scorer, sample: Sample, context: Context) -> Callable[[str], Completion]:
    def scored(text: str) -> Completion:
        completion = Completion(text)
        scorer.score([Group(sample, context, [completion])], [None])
        return completion

    return scored


def _accuracy(scored: Callable[[str], Completion]) -> Callable[[str], float]:
    def accuracy(text: str) -> float:
        completion = scored(text)
        if completion.error and not completion.error.startswith("TimeoutError"):
            raise RuntimeError(completion.error)
        return completion.accuracy

    return accuracy
