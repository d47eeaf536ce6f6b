"""The figures of a training step."""

import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from statistics import fmean

from mmrl.algorithms.advantages import is_flat
from mmrl.core.group import Group, is_right

Columns = dict[str, list[float]]
# V-Triune's list, matched as whole words: "yet" is not in "Yeti".
_REFLECTION = re.compile(
    r"\b(?:re-?(?:check|evaluate|evaluation|examine|think)|(?:check|think|try) again|verify|wait|yet)\b", re.IGNORECASE
)


class Stopwatch:
    def __init__(self) -> None:
        self._seconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._seconds[f"time/{phase}"] += time.perf_counter() - start

    def metrics(self) -> dict[str, float]:
        return {"time/step": sum(self._seconds.values())} | self._seconds


def training_metrics(groups: Sequence[Group]) -> dict[str, float]:
    """Of the model's own completions. A source with no group has no keys, so that its curves get no false zero."""

    def of_groups(groups: Sequence[Group]) -> dict[str, float]:
        return {"flat_groups": fmean(is_flat(group.rewards) for group in groups)} if is_sampled else {}

    sampled = [replace(group, completions=[each for each in group.completions if not each.given]) for group in groups]
    injected = sum(each.given for group in groups for each in group.completions)
    groups = sampled if (is_sampled := any(group.completions for group in sampled)) else groups
    metrics = _means(_common_columns(groups)) | of_groups(groups)
    for source, own in split(groups, lambda group: group.sample.source).items():
        metrics |= prefixed(f"source/{source}", _means(columns(own)) | of_groups(own))
    return metrics | ({"injected": injected} if is_sampled and injected else {})


def columns(groups: Sequence[Group]) -> Columns:
    """The values behind each of a source's means. A mean over no completions has no column."""
    found: Columns = defaultdict(list)
    for prefix, own in by_task(groups).items():
        completions = [completion for group in own for completion in group.completions]
        for name in dict.fromkeys(name for completion in completions for name in completion.parts):
            # A completion that was never verified counts as 0. One verified without this part does not count.
            counted = (each for each in completions if name in each.parts or each.answer is None or each.error)
            found[prefix + name] = [each.parts.get(name, 0.0) for each in counted]
    for group in groups:
        for completion in group.completions:
            reflects = bool(_REFLECTION.search(completion.text))
            found["reflection"].append(reflects)
            found[f"accuracy_{'with' if reflects else 'without'}_reflection"].append(completion.accuracy)
            found[f"length_{'right' if is_right(completion, group) else 'wrong'}"].append(completion.length)
    return dict(found) | _common_columns(groups)


def by_task(groups: Sequence[Group]) -> dict[str, list[Group]]:
    """Keyed by the prefix that keeps tasks' figures apart, which is empty where there is one task."""
    tasks = split(groups, lambda group: f"{group.sample.task}/")
    return tasks if len(tasks) > 1 else {"": list(groups)}


def split(groups: Sequence[Group], key: Callable[[Group], str]) -> dict[str, list[Group]]:
    found = defaultdict(list)
    for group in groups:
        found[key(group)].append(group)
    return found


def prefixed(prefix: str, metrics: Mapping[str, float]) -> dict[str, float]:
    return {f"{prefix}/{name}": float(value) for name, value in metrics.items()}


def _common_columns(groups: Sequence[Group]) -> Columns:
    completions = [completion for group in groups for completion in group.completions]
    fields = "reward", "accuracy", "format", "length", "truncated"
    return {name: [getattr(each, name) for each in completions] for name in fields} | {
        "parse_failures": [not each.parsed and not each.error for each in completions],
        "verifier_errors": [bool(each.error) for each in completions],
    }


def _means(columns: Columns) -> dict[str, float]:
    return {name: fmean(values) for name, values in columns.items()}
