"""Sorts a run's metrics into the report's panels."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from mmrl.reporting.stored_run import StoredRun

Series = dict[int, float]  # by step
_MOST_POINTS, _ALL_POINTS = 400, 150_000  # of one line, and of the page
_EVALUATION, _PARTS, _TIME = "Evaluation, with 95% intervals", "Reward parts", "Seconds for each phase"
_OF_COMPLETIONS = {
    "Reward": ("reward", "accuracy", "format"),
    "Length in tokens": ("length", "length_right", "length_wrong"),
    "Flat groups and faults": ("flat_groups", "truncated", "parse_failures", "verifier_errors"),
}
_OF_THE_STEP = {"Entropy": ("entropy",), "KL": ("kl",), "Loss": ("loss",), "Gradient norm": ("grad_norm",)}
_ASIDE = "reflection", "accuracy_with_reflection", "accuracy_without_reflection", "share", "bad_rows"
_TITLES = {name: title for title, names in (_OF_COMPLETIONS | _OF_THE_STEP).items() for name in names}
_ORDER = _EVALUATION, "Reward", _PARTS, *list(_OF_COMPLETIONS)[1:], *_OF_THE_STEP, _TIME
_ON_EVERY_SOURCE = "verifier_errors"


@dataclass
class Line:
    run: str
    name: str
    steps: list[int]
    values: list[float]
    lows: list[float] = field(default_factory=list)
    highs: list[float] = field(default_factory=list)


@dataclass
class Panel:
    source: str  # empty for the whole run
    title: str
    lines: list[Line]
    is_evaluation: bool
    is_of_all_sources: bool  # and so has no twin among a source's own


def panels(runs: Sequence[StoredRun]) -> list[Panel]:
    found = [(run, *each) for run in runs for each in _sorted_series(run)]
    points = max(2, min(_MOST_POINTS, _ALL_POINTS // (len(found) or 1)))
    lines = defaultdict(list)
    for run, source, title, name, series in found:
        if title == _EVALUATION:
            lines[source, title].append(Line(run.name, name, *_sampled(*series, points)))
        else:
            lines[source, title].append(Line(run.name, name, *_averaged(series[0], points)))
    return [
        Panel(source, title, lines[source, title], title == _EVALUATION, title in (*_OF_THE_STEP, _TIME))
        for source, title in sorted(lines, key=lambda key: (key[0], _ORDER.index(key[1])))
    ]


def _sorted_series(run: StoredRun) -> Iterator[tuple[str, str, str, tuple[Series, Series, Series]]]:
    """Each line's source, panel, name, and values with their bounds."""
    every: dict[str, Series] = defaultdict(dict)
    for step in run.metrics:
        for key, value in step.items():
            # A given completion's reward says nothing of the model.
            if "flat_groups" in step or key.startswith(("eval/", "time/")) or _TITLES.get(key) in _OF_THE_STEP:
                every[key][int(step["step"])] = value
    ends = (key.partition("/")[2].rpartition("/") for key in every if key.count("/") > 1)
    sources = sorted({source for source, _, name in ends if name == _ON_EVERY_SOURCE}, key=len, reverse=True)

    def place(key: str) -> tuple[str, str | None, str]:
        kind, _, rest = key.partition("/")
        if kind not in ("eval", "source"):
            return ("", _TIME, rest) if kind == "time" else ("", _TITLES.get(key), key)
        source = next((each for each in sources if rest.startswith(f"{each}/")), "")
        name = rest.removeprefix(f"{source}/") if source else rest
        if kind == "source":
            return source, None if name in _ASIDE else _TITLES.get(name) if _is_common(name) else _PARTS, name
        is_bound = name.endswith(("/low", "/high")) and key.rpartition("/")[0] in every
        is_aside = name in _ASIDE or (_is_common(name) and name not in ("accuracy", "format"))
        return source, None if is_bound or is_aside else _EVALUATION, name

    def importance(key: str) -> tuple[bool, bool]:
        """Accuracy, then figures that are no means: the task's own, such as AP."""
        return (not key.endswith("/accuracy"), f"{key}/low" in every) if key.startswith("eval/") else (False, False)

    for key in sorted(every, key=importance):
        source, title, name = place(key)
        if title:
            yield source, title, name, (every[key], every.get(f"{key}/low", {}), every.get(f"{key}/high", {}))


def _is_common(name: str) -> bool:
    return _TITLES.get(name) in _OF_COMPLETIONS


def _averaged(series: Series, points: int) -> tuple[list[int], list[float]]:
    steps, width = list(series), -(-len(series) // points)
    windows = [steps[start : start + width] for start in range(0, len(steps), width)]
    return [each[-1] for each in windows], [_rounded(fmean(series[step] for step in each)) for each in windows]


def _sampled(
    series: Series, lows: Series, highs: Series, points: int
) -> tuple[list[int], list[float], list[float], list[float]]:
    """A mean of intervals would be no interval. The first and the last always stay."""
    steps = sorted({*list(series)[:: -(-2 * len(series) // points)], max(series)})
    values, low, high = ([_rounded(part.get(step, series[step])) for step in steps] for part in (series, lows, highs))
    return steps, values, low, high


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")
