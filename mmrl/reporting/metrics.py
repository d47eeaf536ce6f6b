"""The figures of a step and of an evaluation."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from statistics import fmean

from mmrl.algorithms.advantages import is_flat
from mmrl.group import Group
from mmrl.task import Task


class Stopwatch:
    def __init__(self) -> None:
        self._seconds: dict[str, float] = {}

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._seconds[f"time/{phase}"] = time.perf_counter() - start

    def metrics(self) -> dict[str, float]:
        return {"time/step": sum(self._seconds.values())} | self._seconds


def training_metrics(groups: Sequence[Group]) -> dict[str, float]:
    """A source with no group in the step has no keys, so that its curves get no false zero."""

    def summary(groups: Sequence[Group]) -> dict[str, float]:
        return _means(groups) | {"flat_groups": fmean(is_flat(group.rewards) for group in groups)}

    metrics = summary(groups)
    for source, own in split(groups, lambda group: group.sample.source).items():
        metrics |= _prefixed(f"source/{source}", _parts(own) | summary(own))
    return metrics


def evaluation_metrics(groups: Sequence[Group], tasks: Mapping[str, Task]) -> dict[str, float]:
    if not groups:
        return {}
    metrics = {"eval/accuracy": _means(groups)["accuracy"]}
    for source, own in split(groups, lambda group: group.sample.source).items():
        metrics |= _prefixed(f"eval/{source}", _parts(own) | _means(own))
        by_task = split(own, lambda group: group.sample.task)
        for task, task_groups in by_task.items():
            prefix = f"eval/{source}/{task}" if len(by_task) > 1 else f"eval/{source}"
            metrics |= _prefixed(prefix, tasks[task].metrics(task_groups))
    return metrics


def split(groups: Sequence[Group], key: Callable[[Group], str]) -> dict[str, list[Group]]:
    found = defaultdict(list)
    for group in groups:
        found[key(group)].append(group)
    return found


def _means(groups: Sequence[Group]) -> dict[str, float]:
    completions = [completion for group in groups for completion in group.completions]
    fields = "reward", "accuracy", "format", "length", "truncated"
    return {name: fmean(getattr(each, name) for each in completions) for name in fields} | {
        "parse_failures": fmean(not each.parsed and not each.error for each in completions),
        "verifier_errors": fmean(bool(each.error) for each in completions),
    }


def _parts(groups: Sequence[Group]) -> dict[str, float]:
    values = defaultdict(list)
    for completion in (completion for group in groups for completion in group.completions):
        for name, value in completion.parts.items():
            values[name].append(value)
    return {name: fmean(each) for name, each in values.items()}


def _prefixed(prefix: str, metrics: Mapping[str, float]) -> dict[str, float]:
    return {f"{prefix}/{name}": float(value) for name, value in metrics.items()}
