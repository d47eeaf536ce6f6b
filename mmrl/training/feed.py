"""Supplies posed prompts, passing over the rows that cannot be used."""

from collections.abc import Iterator, Sequence
from itertools import chain, islice
from random import Random

from mmrl.config.schema import Config
from mmrl.data.bad_rows import BadRows
from mmrl.data.mixture import Mixture
from mmrl.data.prefetch import Prefetcher
from mmrl.data.source import Source
from mmrl.distributed.cluster import Cluster
from mmrl.errors import UserError
from mmrl.models.family import Family
from mmrl.training.posing import Posed, pose

_ROWS_AHEAD = 32  # in a sweep


class TrainingFeed:
    """All ranks draw the same rows, and take turns to pose them, so a step's rows do not depend on their number."""

    def __init__(
        self, sources: Sequence[Source], family: Family, config: Config, bad_rows: BadRows, cluster: Cluster
    ) -> None:
        self._sources, self._family, self._config, self._bad_rows = sources, family, config, bad_rows
        self.mixture = Mixture(list(map(len, sources)), [source.config.weight for source in sources], config.train.seed)
        self._prefetcher, self._cluster = Prefetcher(config), cluster

    def take(self, progress: float) -> dict[int, Posed]:
        """This rank's share of one step's prompts, by the number of their draw."""
        posed: dict[int, Posed] = {}
        missing = self._config.train.prompts_per_step
        while missing:
            draws = {}
            for _ in range(missing):
                number, index = self.mixture.draw()
                draws[sum(self.mixture.drawn)] = self._sources[number], index, self.mixture.drawn[number]
            outcomes = self._pose({key: draw[:2] for key, draw in draws.items()}, progress)
            posed |= {key: each for key, each in outcomes.items() if isinstance(each, Posed)}
            errors = self._cluster.merge({key: each for key, each in outcomes.items() if isinstance(each, UserError)})
            with self._cluster.agreeing():
                for key, error in errors.items():
                    source, index, tried = draws[key]
                    self._bad_rows.add(source, index, error, tried)
            missing = len(errors)
        return posed

    def metrics(self) -> dict[str, float]:
        counts = self._bad_rows.metrics("source", self._sources)
        return {"bad_rows": sum(counts.values())} | counts

    def _pose(self, rows: dict[int, tuple[Source, int]], progress: float) -> dict[int, Posed | UserError]:
        rank, size, config = self._cluster.rank, self._cluster.size, self._config
        keys, outcomes = list(rows)[rank::size], dict[int, Posed | UserError]()
        next_step = islice(self.mixture.upcoming(), rank, config.train.prompts_per_step, size)
        later = [(self._sources[number], index) for number, index in next_step]
        for place, key in enumerate(keys):
            try:
                decoded = self._prefetcher.take(rows[key], chain((rows[each] for each in keys[place + 1 :]), later))
                rng = Random(f"{config.train.seed} {key}")
                outcomes[key] = pose(decoded, self._family, config, rng, progress, training=True)
            except UserError as error:
                outcomes[key] = error
        return outcomes


def sweep(
    source: Source, rows: range, family: Family, config: Config, training: bool = False
) -> Iterator[tuple[int, Posed | UserError]]:
    """Each row in order. Problems are seeded by the row alone, so every sweep of every run sets the same."""
    prefetcher = Prefetcher(config)
    for place, index in enumerate(rows):
        outcome: Posed | UserError
        try:
            decoded = prefetcher.take((source, index), ((source, each) for each in rows[place + 1 :][:_ROWS_AHEAD]))
            outcome = pose(decoded, family, config, Random(index), 0.0 if training else 1.0, training)
        except UserError as error:
            outcome = error
        yield index, outcome
