"""The figures of an evaluation. `NAME/low` and `NAME/high` bound each one's 95% interval."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean

from mmrl.core.group import Group, is_right
from mmrl.core.task import Task
from mmrl.scoring.intervals import jackknife_intervals, mean_interval
from mmrl.scoring.metrics import Columns, by_task, columns, prefixed, split


def evaluation_metrics(
    groups: Sequence[Group], tasks: Mapping[str, Task], task_intervals: bool = False
) -> dict[str, float]:
    """`task_intervals` also bounds the tasks' own figures, such as AP, which takes twenty times as long as they do."""
    if not groups:
        return {}
    metrics = _estimates({"eval/accuracy": [each.accuracy for group in groups for each in group.completions]})
    for source, own in split(groups, lambda group: group.sample.source).items():
        figures = _estimates(columns(own))
        for prefix, rows in by_task(own).items():
            measure = tasks[rows[0].sample.task].metrics
            values = {
                name: value
                for name, value in measure(rows).items()
                if not math.isclose(value, figures.get(prefix + name, math.nan))  # else it is a mean we already have
            }
            intervals = jackknife_intervals(rows, measure, values) if task_intervals and values else {}
            for name, value in values.items():
                for bound in "low", "high":
                    figures.pop(f"{prefix}{name}/{bound}", None)
                figures |= _with_bounds(prefix + name, value, intervals.get(name))
        metrics |= prefixed(f"eval/{source}", figures)
    return metrics


def pass_at_k_metrics(groups: Sequence[Group], ks: Sequence[int]) -> dict[str, float]:
    sources = split(groups, lambda group: f"eval/{group.sample.source}") | {"eval": list(groups)}
    return _estimates(
        {f"{name}/pass@{k}": [_pass_at(k, each) for each in own] for name, own in sources.items() for k in ks}
    )


def as_table(metrics: Mapping[str, float]) -> str:
    names = [name for name in metrics if not name.endswith(("/low", "/high"))]
    width = max(map(len, names))
    rows = []
    for name in names:
        interval = f"[{metrics[f'{name}/low']:.4f}, {metrics[f'{name}/high']:.4f}]" if f"{name}/low" in metrics else ""
        rows.append(f"{name:<{width}}  {metrics[name]:9.4f}  {interval}")
    return "\n".join([f"{'metric':<{width}}  {'value':>9}  95% interval", *rows])


def _pass_at(k: int, group: Group) -> float:
    """The chance that k completions drawn from the group hold a right one (Chen et al., 2021)."""
    wrong = sum(not is_right(completion, group) for completion in group.completions)
    return 1 - math.comb(wrong, k) / math.comb(len(group.completions), k)


def _estimates(columns: Columns) -> dict[str, float]:
    figures: dict[str, float] = {}
    for name, values in columns.items():
        figures |= _with_bounds(name, fmean(values), mean_interval(values, is_share=not name.startswith("length")))
    return figures


def _with_bounds(name: str, value: float, interval: tuple[float, float] | None) -> dict[str, float]:
    return {name: value} | ({f"{name}/low": interval[0], f"{name}/high": interval[1]} if interval else {})
