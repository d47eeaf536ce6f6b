"""Supplies posed prompts, passing over the rows that cannot be used."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from random import Random
from typing import TypeVar

from mmrl.algorithms.curriculum import Signals, source_shares, updated_signals
from mmrl.config.schema import Config
from mmrl.core.errors import UserError
from mmrl.core.group import Group
from mmrl.data.bad_rows import BadRows
from mmrl.data.mixture import Mixture
from mmrl.data.prefetch import Decoded, Prefetcher, decode, worker_count
from mmrl.data.source import Source
from mmrl.distributed.cluster import Cluster
from mmrl.models.family import Family, SharingFamily
from mmrl.rollout.prompts import Posed, start_posing

_Result = TypeVar("_Result")
_ROWS_AHEAD = 32  # that a sweep decodes
_ROWS_TOGETHER = 8  # that a sweep tokenises


@dataclass(frozen=True)
class Draw:
    """Enough to pose a prompt."""

    key: int  # its number among the stage's draws
    source: int
    index: int
    progress: float


@dataclass(frozen=True)
class FeedPlace:
    """One entry for each source."""

    drawn: list[int]
    owed: list[float]
    signals: list[float | None]


@dataclass(frozen=True)
class Taken:
    posed: dict[int, Posed]  # this rank's, by the key of their draw
    draws: dict[int, Draw]  # of all ranks
    place: FeedPlace  # after them
    metrics: dict[str, float]


class TrainingFeed:
    """All ranks draw the same rows, and take turns to pose them, so a step's rows do not depend on their number."""

    def __init__(
        self, sources: Sequence[Source], family: Family, config: Config, bad_rows: BadRows, cluster: Cluster
    ) -> None:
        self._sources, self._family, self._config, self._bad_rows = sources, family, config, bad_rows
        self._mixture = Mixture(list(map(len, sources)), [each.config.weight for each in sources], config.train.seed)
        self._signals: Signals = [None] * len(sources)
        self._cluster = cluster
        self._prefetcher = Prefetcher(config, family)
        self._tokenisers = _tokenising_workers(family, config)

    def take(self, count: int, progress: float) -> Taken:
        mixture, posed, draws = self._mixture, dict[int, Posed](), dict[int, Draw]()
        mixture.weights = source_shares(self._config.data, progress, self._signals, mixture.drawn)
        while count:
            tried = {}
            for key in range(sum(mixture.drawn) + 1, sum(mixture.drawn) + 1 + count):
                draws[key] = Draw(key, *mixture.draw(), progress)
                tried[key] = mixture.drawn[draws[key].source]
            outcomes = self._pose([draws[key] for key in tried])
            posed |= {key: each for key, each in outcomes.items() if isinstance(each, Posed)}
            errors = self._cluster.merge({key: each for key, each in outcomes.items() if isinstance(each, UserError)})
            with self._cluster.sync_errors():
                for key, error in errors.items():
                    self._bad_rows.add(*self._row(draws[key]), error, tried[key])
            count = len(errors)
        return Taken(posed, draws, self.place(), self._metrics())

    def pose_again(self, draw: Draw) -> Posed:
        decoded = decode(self._sources[draw.source].problem(draw.index), self._config, self._family)
        return self._start_posing(draw, decoded)()

    def observe(self, place: FeedPlace, groups: Iterable[tuple[int, Group]]) -> FeedPlace:
        """Lets the curriculum see a step's groups, each with its source's number."""
        self._signals = updated_signals(self._config.data, self._signals, groups)
        return replace(place, signals=list(self._signals))

    def place(self) -> FeedPlace:
        return FeedPlace(list(self._mixture.drawn), list(self._mixture.owed), list(self._signals))

    def rewind(self, place: FeedPlace) -> None:
        self._mixture.drawn, self._mixture.owed, self._signals = list(place.drawn), list(place.owed), place.signals

    def _metrics(self) -> dict[str, float]:
        counts, data = self._bad_rows.metrics("source", self._sources), self._config.data
        shares = {
            f"source/{each.name}/share": share for each, share in zip(data.train, self._mixture.weights, strict=True)
        }
        varies = data.curriculum or any(source.weight_schedule for source in data.train)
        return {"bad_rows": sum(counts.values())} | counts | (shares if varies else {})

    def _pose(self, draws: Sequence[Draw]) -> dict[int, Posed | UserError]:
        rank, size = self._cluster.rank, self._cluster.size
        own = draws[rank::size]
        next_step = islice(self._mixture.upcoming(), rank, self._config.train.prompts_per_step, size)
        later = [(self._sources[number], index) for number, index in next_step]

        def start(place: int) -> Callable[[], Posed]:
            upcoming = chain(map(self._row, own[place + 1 :]), later)
            return self._start_posing(own[place], self._prefetcher.take(self._row(own[place]), upcoming))

        outcomes = _pose_together(start, range(len(own)))
        return {draw.key: outcome for draw, outcome in zip(own, outcomes, strict=True)}

    def _start_posing(self, draw: Draw, decoded: Decoded) -> Callable[[], Posed]:
        rng = Random(f"{self._config.train.seed} {draw.key}")
        return start_posing(
            decoded, self._family, self._config, rng, draw.progress, training=True, workers=self._tokenisers
        )

    def _row(self, draw: Draw) -> tuple[Source, int]:
        return self._sources[draw.source], draw.index


def sweep(
    source: Source, rows: range, family: Family, config: Config, training: bool = False
) -> Iterator[tuple[int, Posed | UserError]]:
    """Each row in order. Problems are seeded by the row alone, so every sweep of every run sets the same."""
    prefetcher = Prefetcher(config, family)
    tokenisers = _tokenising_workers(family, config)
    progress = 0.0 if training else 1.0

    def start(place: int) -> Callable[[], Posed]:
        upcoming = ((source, index) for index in rows[place + 1 :][:_ROWS_AHEAD])
        decoded = prefetcher.take((source, rows[place]), upcoming)
        return start_posing(decoded, family, config, Random(rows[place]), progress, training, tokenisers)

    for first in range(0, len(rows), _ROWS_TOGETHER):
        places = range(len(rows))[first : first + _ROWS_TOGETHER]
        yield from zip(rows[first : first + _ROWS_TOGETHER], _pose_together(start, places), strict=True)


def _pose_together(start: Callable[[int], Callable[[], Posed]], places: range) -> list[Posed | UserError]:
    """Starts every row before it waits for any, so that the workers tokenise them side by side."""
    started = [_attempt(partial(start, place)) for place in places]
    return [finish if isinstance(finish, UserError) else _attempt(finish) for finish in started]


def _attempt(work: Callable[[], _Result]) -> _Result | UserError:
    try:
        return work()
    except UserError as error:
        return error


def _tokenising_workers(family: Family, config: Config) -> Executor | None:
    """They have a pool of their own, or this step's prompts would queue behind the next step's photos."""
    # An unknown processor may change its tokenizer's settings in each call, which fails beside another thread.
    if not isinstance(family, SharingFamily) or not worker_count(config):
        return None
    family.tokenizer.encode("")  # the first call replaces the padding and truncation that its file may set
    return ThreadPoolExecutor(worker_count(config), "mmrl-tokenise")
