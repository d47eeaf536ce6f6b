"""Counts the rows that cannot be used, names each once, and stops the run when they are too many."""

from collections import defaultdict
from collections.abc import Iterable

from mmrl.core.console import notice
from mmrl.core.errors import UserError
from mmrl.data.source import Source

_FIRST_LOOK = 200  # rows of each source; also the fewest over which a share is judged


class BadRows:
    def __init__(self, largest_share: float) -> None:
        self._largest_share = largest_share
        self._bad: dict[Source, set[int]] = defaultdict(set)
        # From before a resume. They may have been mended since, so they count in the metrics but stop nothing.
        self.earlier: dict[Source, set[int]] = {}

    def look_over(self, sources: Iterable[Source]) -> None:
        """Tries rows from all through each source, so that a mistake in all of them shows before a model loads."""
        for source in sources:
            count = min(len(source), _FIRST_LOOK)
            for index in (number * len(source) // count for number in range(count)):
                try:
                    source.problem(index)
                except UserError as error:
                    self.add(source, index, error, tried=0)

    def add(self, source: Source, index: int, error: UserError, tried: int) -> None:
        """`tried` is how many of the source's rows have been drawn so far."""
        bad = self._bad[source]
        is_new = index not in bad
        bad.add(index)
        seen = min(len(source), _FIRST_LOOK + tried)
        # One bad row is a large share of a tiny source, but no sign of a general mistake.
        if len(bad) == len(source) or len(bad) > max(self._largest_share > 0, self._largest_share * seen):
            raise UserError(
                f"{error}\n{len(bad)} of {seen} rows of {source.name} cannot be used, which is over data.max_bad_share "
                f"({self._largest_share:g}). `mmrl check` lists them all; mend them and run the command again."
            )
        if is_new:
            notice(f"Skipping {error}")

    def count(self, source: Source) -> int:
        return len(self.met(source))

    def met(self, source: Source) -> set[int]:
        return self._bad[source] | self.earlier.get(source, set())

    def metrics(self, prefix: str, sources: Iterable[Source]) -> dict[str, float]:
        """How many bad rows have been found so far, for the sources that have any."""
        return {f"{prefix}/{source.name}/bad_rows": self.count(source) for source in sources if self.count(source)}
