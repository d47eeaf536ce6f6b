"""The sources' weights at each step: fixed, on a schedule, or adapted to what the model can still learn."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean

from mmrl.algorithms.advantages import mean_accuracy
from mmrl.config.data import DataConfig
from mmrl.core.group import Group

Signals = Sequence[float | None]  # each source's running mean; None until it has been drawn


def source_shares(data: DataConfig, progress: float, signals: Signals, drawn: Sequence[int]) -> list[float]:
    weights = [source.weight_at(progress) for source in data.train]
    if data.curriculum:
        # As in DUMP, an upper confidence bound keeps a neglected source from staying so.
        bonuses = (math.sqrt(2 * math.log(sum(drawn) + 1) / (count + 1)) for count in drawn)
        scores = [(1.0 if signal is None else signal) + bonus for signal, bonus in zip(signals, bonuses, strict=True)]
        best = max(score for score, weight in zip(scores, weights, strict=True) if weight)
        factors = (math.exp(min(0.0, score - best) / data.curriculum.temperature) for score in scores)
        weights = [weight * factor for weight, factor in zip(weights, factors, strict=True)]
    return [weight / sum(weights) for weight in weights]


def updated_signals(data: DataConfig, signals: Signals, groups: Iterable[tuple[int, Group]]) -> Signals:
    """`groups` are the step's, each with its source's number."""
    if (settings := data.curriculum) is None:
        return signals
    found, result = defaultdict(list), list(signals)
    for number, group in groups:
        size = fmean(abs(completion.advantage) for completion in group.completions)
        found[number].append(size if settings.signal == "advantage" else 1 - mean_accuracy(group))
    for number, values in found.items():
        before, now = signals[number], fmean(values)
        result[number] = now if before is None else settings.smoothing * before + (1 - settings.smoothing) * now
    return result
