"""Supplies posed prompts, passing over the rows that cannot be used."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from random import Random

from mmrl.config.schema import Config
from mmrl.data.bad_rows import BadRows
from mmrl.data.mixture import Mixture
from mmrl.data.prefetch import Prefetcher
from mmrl.data.source import Source
from mmrl.errors import UserError
from mmrl.models.family import Family
from mmrl.training.posing import Posed, pose

_ROWS_AHEAD = 32  # in a sweep


class TrainingFeed:
    def __init__(self, sources: Sequence[Source], family: Family, config: Config, bad_rows: BadRows) -> None:
        self._sources, self._family, self._config, self._bad_rows = sources, family, config, bad_rows
        self.mixture = Mixture(list(map(len, sources)), [source.config.weight for source in sources], config.train.seed)
        self._prefetcher = Prefetcher(config)

    def take(self, progress: float) -> list[Posed]:
        """One step's prompts. If that fails, the same rows are drawn next time."""
        before, posed = list(self.mixture.drawn), list[Posed]()
        try:
            while len(posed) < self._config.train.prompts_per_step:
                posed += self._draw(progress)
        except BaseException:
            self.mixture.drawn = before
            raise
        return posed

    def metrics(self) -> dict[str, float]:
        counts = self._bad_rows.metrics("source", self._sources)
        return {"bad_rows": sum(counts.values())} | counts

    def _draw(self, progress: float) -> list[Posed]:
        number, index = self.mixture.draw()
        source, rng = self._sources[number], Random(f"{self._config.train.seed} {sum(self.mixture.drawn)}")
        ahead = islice(self.mixture.upcoming(), self._config.train.prompts_per_step)
        try:
            decoded = self._prefetcher.take((source, index), ((self._sources[n], row) for n, row in ahead))
            return [pose(decoded, self._family, self._config, rng, progress, training=True)]
        except UserError as error:
            self._bad_rows.add(source, index, error, tried=self.mixture.drawn[number])
            return []


def sweep(
    source: Source,
    family: Family,
    config: Config,
    on_bad_row: Callable[[Source, int, UserError, int], None],
    training: bool = False,
    limit: int | None = None,
) -> Iterator[tuple[int, Posed]]:
    """Each usable row in order. Problems are seeded by the row alone, so every sweep of every run sets the same."""
    prefetcher, count = Prefetcher(config), min(len(source), limit or len(source))
    for index in range(count):
        upcoming = ((source, each) for each in range(index + 1, min(count, index + 1 + _ROWS_AHEAD)))
        try:
            decoded = prefetcher.take((source, index), upcoming)
            posed = pose(decoded, family, config, Random(index), 0.0 if training else 1.0, training)
        except UserError as error:
            on_bad_row(source, index, error, index + 1)
        else:
            yield index, posed
