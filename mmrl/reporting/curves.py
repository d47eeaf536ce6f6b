"""Sorts the metrics of one or more runs into the report's panels, and thins out long curves."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from mmrl.reporting.stored_run import StoredRun

Series = dict[int, float]  # a metric's values by step
_MAX_POINTS_PER_LINE = 400
_MAX_POINTS_PER_PAGE = 150_000

_EVALUATION = "Evaluation, with 95% intervals"
_REWARD = "Reward"
_PARTS = "Reward parts"
_LENGTH = "Length in tokens"
_FAULTS = "Flat groups and faults"
_EPISODES = "Turns and calls in an episode"
_TIME = "Seconds for each phase"
# The panel of each metric that describes completions. These are logged for the whole run and for each source.
_COMPLETION_PANELS = {
    "reward": _REWARD,
    "accuracy": _REWARD,
    "format": _REWARD,
    "accuracy_with_call": _REWARD,
    "accuracy_without_call": _REWARD,
    "turns": _EPISODES,
    "calls": _EPISODES,
    "failed_calls": _EPISODES,
    "unfinished": _FAULTS,
    "length": _LENGTH,
    "length_right": _LENGTH,
    "length_wrong": _LENGTH,
    "flat_groups": _FAULTS,
    "truncated": _FAULTS,
    "parse_failures": _FAULTS,
    "verifier_errors": _FAULTS,
}
# The panel of each metric that describes the update. These are logged only for the whole run.
_UPDATE_PANELS = {"entropy": "Entropy", "kl": "KL", "loss": "Loss", "grad_norm": "Gradient norm"}
_PANEL_ORDER = (_EVALUATION, _REWARD, _PARTS, _EPISODES, _LENGTH, _FAULTS, *_UPDATE_PANELS.values(), _TIME)
_NOT_PLOTTED = ("reflection", "accuracy_with_reflection", "accuracy_without_reflection", "share", "bad_rows", "rows")


@dataclass
class Line:
    """One metric of one run, as it is plotted. Only an evaluation metric has `lows` and `highs`."""

    run: str
    name: str
    steps: list[int]
    values: list[float]
    lows: list[float] = field(default_factory=list)
    highs: list[float] = field(default_factory=list)


@dataclass
class Panel:
    """One plot. `report.js` gets it as JSON."""

    source: str  # empty for the whole run
    title: str
    lines: list[Line]
    is_evaluation: bool
    is_of_all_sources: bool  # no source has its own version, so it stays visible when one source is selected


@dataclass(frozen=True)
class _Curve:
    """One metric of one run at full length, and the panel that it belongs in."""

    run: str
    source: str
    title: str
    name: str
    values: Series
    lows: Series
    highs: Series


def panels(runs: Sequence[StoredRun]) -> list[Panel]:
    """Returns the whole run's panels and then each source's. Several runs share the same panels."""
    curves = [curve for run in runs for curve in _curves(run)]
    points_per_line = min(_MAX_POINTS_PER_LINE, _MAX_POINTS_PER_PAGE // max(1, len(curves)))
    points_per_line = max(2, points_per_line)

    panels_by_key: dict[tuple[str, str], Panel] = {}
    for curve in curves:
        key = (curve.source, curve.title)
        if key not in panels_by_key:
            panels_by_key[key] = _empty_panel(curve.source, curve.title)
        panel = panels_by_key[key]
        if panel.is_evaluation:
            panel.lines.append(_subsampled_line(curve, points_per_line))
        else:
            panel.lines.append(_averaged_line(curve, points_per_line))
    return sorted(panels_by_key.values(), key=lambda panel: (panel.source, _PANEL_ORDER.index(panel.title)))


def _empty_panel(source: str, title: str) -> Panel:
    is_of_all_sources = title == _TIME or title in _UPDATE_PANELS.values()
    return Panel(source, title, lines=[], is_evaluation=title == _EVALUATION, is_of_all_sources=is_of_all_sources)


def _curves(run: StoredRun) -> Iterator[_Curve]:
    """Yields the run's metrics that are plotted, in the order of the legends."""
    series = _series_by_key(run)
    sources = _source_names(series)
    for key in sorted(series, key=lambda key: _legend_rank(key, series)):
        source, name = _split_key(key, sources)
        title = _panel_title(key, name, series)
        if title is not None:
            lows = series.get(f"{key}/low", {})
            highs = series.get(f"{key}/high", {})
            yield _Curve(run.name, source, title, name, series[key], lows, highs)


def _series_by_key(run: StoredRun) -> dict[str, Series]:
    series: dict[str, Series] = defaultdict(dict)
    for step_metrics in run.metrics:
        # A supervised step has no `flat_groups`. Its rewards are those of given completions, not of the model's.
        has_sampled = "flat_groups" in step_metrics
        for key, value in step_metrics.items():
            if has_sampled or key.startswith(("eval/", "time/")) or key in _UPDATE_PANELS:
                series[key][int(step_metrics["step"])] = value
    return series


def _source_names(series: Mapping[str, Series]) -> list[str]:
    """Returns the sources' names, longest first, because one name may begin with another.

    Names may hold slashes, so they are read from a key that every source has: KIND/SOURCE/verifier_errors.
    """
    sources = set()
    for key in series:
        parts = key.split("/")
        if len(parts) > 2 and parts[-1] == "verifier_errors":
            sources.add("/".join(parts[1:-1]))
    return sorted(sources, key=len, reverse=True)


def _legend_rank(key: str, series: Mapping[str, Series]) -> tuple[bool, bool]:
    """Returns a sort key that puts evaluation accuracy first, then metrics without an interval (AP), then the means."""
    if not key.startswith("eval/"):
        return False, False
    is_accuracy = key.endswith("/accuracy")
    has_interval = f"{key}/low" in series
    return not is_accuracy, has_interval


def _split_key(key: str, sources: Sequence[str]) -> tuple[str, str]:
    """Returns a metric's source, which is empty for the whole run, and its name in the legend."""
    kind, _, rest = key.partition("/")
    if kind == "time":
        return "", rest
    if kind not in ("eval", "source"):
        return "", key
    for source in sources:
        if source and rest.startswith(f"{source}/"):
            return source, rest.removeprefix(f"{source}/")
    return "", rest


def _panel_title(key: str, name: str, series: Mapping[str, Series]) -> str | None:
    """Returns the title of the metric's panel, or None if the metric is not plotted."""
    kind = key.partition("/")[0]
    if kind == "time":
        return _TIME
    if name in _NOT_PLOTTED:
        return None
    if kind == "source":
        return _COMPLETION_PANELS.get(name, _PARTS)
    if kind == "eval":
        is_interval_end = name.endswith(("/low", "/high")) and key.rpartition("/")[0] in series
        is_minor = name in _COMPLETION_PANELS and name not in ("accuracy", "format")
        return None if is_interval_end or is_minor else _EVALUATION
    return _COMPLETION_PANELS.get(key) or _UPDATE_PANELS.get(key)


def _averaged_line(curve: _Curve, max_points: int) -> Line:
    """Averages the curve over windows of steps. Each mean is plotted at its window's last step."""
    steps = list(curve.values)
    window_size = math.ceil(len(steps) / max_points)
    line = Line(curve.run, curve.name, steps=[], values=[])
    for start in range(0, len(steps), window_size):
        window = steps[start : start + window_size]
        line.steps.append(window[-1])
        line.values.append(_rounded(fmean(curve.values[step] for step in window)))
    return line


def _subsampled_line(curve: _Curve, max_points: int) -> Line:
    """Keeps evenly spaced points, with the first and the last, since a mean of intervals would not be an interval."""
    # Each point also carries its interval, so only half as many are kept.
    stride = math.ceil(2 * len(curve.values) / max_points)
    kept_steps = set(list(curve.values)[::stride])
    kept_steps.add(max(curve.values))
    line = Line(curve.run, curve.name, steps=sorted(kept_steps), values=[])
    for step in line.steps:
        value = curve.values[step]
        line.values.append(_rounded(value))
        line.lows.append(_rounded(curve.lows.get(step, value)))
        line.highs.append(_rounded(curve.highs.get(step, value)))
    return line


def _rounded(value: float) -> float:
    """Rounds to four significant digits, which keeps the page small."""
    return float(f"{value:.4g}")
