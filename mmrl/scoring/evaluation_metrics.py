"""Computes the metrics of an evaluation. `NAME/low` and `NAME/high` are the ends of a metric's 95% interval."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean

from mmrl.core.group import Group, is_right
from mmrl.core.task import Task
from mmrl.scoring.intervals import Interval, jackknife_intervals, mean_interval
from mmrl.scoring.metrics import EPISODE_COUNTS, Columns, by_task, prefixed, source_columns, split


class EvaluationMetrics(dict[str, float]):
    """An evaluation's metrics, which know what a summary of them needs."""

    def __init__(self) -> None:
        super().__init__()
        self.rows: dict[str, int] = {}  # by source
        self.standard: dict[str, list[str]] = {}  # for each source, the names that its tasks' `metrics` gave


def evaluation_metrics(
    groups: Sequence[Group], tasks: Mapping[str, Task], task_intervals: bool = False
) -> EvaluationMetrics:
    """Returns the overall accuracy, and each source's means and task metrics.

    Every mean has an interval. With `task_intervals`, so do the results of `Task.metrics`, such as AP. That takes
    twenty times as long as computing them once.
    """
    metrics = EvaluationMetrics()
    if not groups:
        return metrics
    accuracies = [completion.accuracy for group in groups for completion in group.completions]
    metrics |= _means_with_intervals({"eval/accuracy": accuracies})
    for source, source_groups in split(groups, lambda group: group.sample.source).items():
        source_metrics, standard = _source_metrics(source_groups, tasks, task_intervals)
        metrics |= prefixed(f"eval/{source}", source_metrics)
        metrics.rows[source] = len(source_groups)
        metrics.standard[source] = standard
    return metrics


def pass_at_k_metrics(groups: Sequence[Group], ks: Sequence[int]) -> dict[str, float]:
    """Returns pass@k for each source, and then for all sources together."""
    groups_by_prefix = split(groups, lambda group: f"eval/{group.sample.source}")
    groups_by_prefix["eval"] = list(groups)
    columns: Columns = {}
    for prefix, prefix_groups in groups_by_prefix.items():
        for k in ks:
            columns[f"{prefix}/pass@{k}"] = [_pass_at(k, group) for group in prefix_groups]
    return _means_with_intervals(columns)


def _source_metrics(
    groups: Sequence[Group], tasks: Mapping[str, Task], task_intervals: bool
) -> tuple[dict[str, float], list[str]]:
    """Returns one source's means and the results of its tasks' `metrics`, and then the names of those results."""
    standard = []
    metrics = _means_with_intervals(source_columns(groups))
    for prefix, task_groups in by_task(groups).items():
        task = tasks[task_groups[0].sample.task]
        task_values = {}
        for name, value in task.metrics(task_groups).items():
            standard.append(prefix + name)
            repeats_a_mean = math.isclose(value, metrics.get(prefix + name, math.nan))
            if not repeats_a_mean:
                task_values[name] = value

        intervals: dict[str, Interval] = {}
        if task_intervals and task_values:
            intervals = jackknife_intervals(task_groups, task.metrics, task_values)
        for name, value in task_values.items():
            # The task's value replaces a mean of the same name, so that mean's interval no longer applies.
            metrics.pop(f"{prefix}{name}/low", None)
            metrics.pop(f"{prefix}{name}/high", None)
            metrics |= _with_interval(prefix + name, value, intervals.get(name))
    return metrics, standard


def _pass_at(k: int, group: Group) -> float:
    """Returns the chance that k completions picked from the group include a right one (Chen et al., 2021)."""
    wrong = [completion for completion in group.completions if not is_right(completion, group)]
    return 1 - math.comb(len(wrong), k) / math.comb(len(group.completions), k)


def _means_with_intervals(columns: Columns) -> dict[str, float]:
    metrics: dict[str, float] = {}
    for name, values in columns.items():
        mean = fmean(values)
        interval = mean_interval(values, is_share=not name.startswith("length") and name not in EPISODE_COUNTS)
        metrics |= _with_interval(name, mean, interval)
    return metrics


def _with_interval(name: str, value: float, interval: Interval | None) -> dict[str, float]:
    if interval is None:
        return {name: value}
    low, high = interval
    return {name: value, f"{name}/low": low, f"{name}/high": high}
