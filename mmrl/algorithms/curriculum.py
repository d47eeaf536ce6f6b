"""The sources' weights at each step: fixed, on a schedule, or adapted to what the model can still learn."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean

from mmrl.config.data import DataConfig
from mmrl.core.group import Group, mean_accuracy

# For each source, a running mean of how much there is to learn from it. It is None until the source has been used.
LearningSignals = list[float | None]


def source_shares(data: DataConfig, progress: float, signals: LearningSignals, counts: Sequence[int]) -> list[float]:
    """Returns each source's share of the next prompts. `counts` says how many prompts each has given so far."""
    weights = [source.weight_at(progress) for source in data.train]
    if data.curriculum:
        scores = []
        for signal, count in zip(signals, counts, strict=True):
            # As in DUMP, an upper confidence bound keeps a neglected source from staying neglected.
            bonus = math.sqrt(2 * math.log(sum(counts) + 1) / (count + 1))
            scores.append((1.0 if signal is None else signal) + bonus)
        best = max(score for score, weight in zip(scores, weights, strict=True) if weight)
        factors = [math.exp(min(0.0, score - best) / data.curriculum.temperature) for score in scores]
        weights = [weight * factor for weight, factor in zip(weights, factors, strict=True)]
    return [weight / sum(weights) for weight in weights]


def updated_signals(data: DataConfig, signals: LearningSignals, groups: Iterable[tuple[int, Group]]) -> LearningSignals:
    """Returns the running means after a step. Each of the step's groups comes with the number of its source."""
    settings = data.curriculum
    if settings is None:
        return signals
    by_source = defaultdict(list)
    for source, group in groups:
        if settings.signal == "advantage":
            by_source[source].append(fmean(abs(completion.advantage) for completion in group.completions))
        else:
            by_source[source].append(1 - mean_accuracy(group))
    updated = list(signals)
    for source, values in by_source.items():
        before = signals[source]
        now = fmean(values)
        updated[source] = now if before is None else settings.smoothing * before + (1 - settings.smoothing) * now
    return updated
