"""The order in which weighted sources are trained on."""

import copy
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray


class Mixture:
    """Picks rows so that each source gets its weight's share. A source is reshuffled each time that it runs out.

    `weights` may change between picks. `drawn` and `owed` are all the state that a resumed run needs.
    """

    def __init__(self, sizes: Sequence[int], weights: Sequence[float], seed: int) -> None:
        self._sizes = sizes
        self._seed = seed
        # Maps a source to its current epoch and that epoch's order of rows.
        self._orders: dict[int, tuple[int, NDArray[np.int64]]] = {}
        self.weights = weights
        self.drawn = [0] * len(sizes)  # how many rows have been picked from each source
        self.owed = [0.0] * len(sizes)  # how many picks each source is behind its share

    def draw(self) -> tuple[int, int]:
        """Picks the next row, and returns its source's number and its index in that source."""
        total = sum(self.weights)
        self.owed = [owed + weight / total for owed, weight in zip(self.owed, self.weights, strict=True)]
        active = [number for number, weight in enumerate(self.weights) if weight]
        # Rounding makes a tie go to the first source, whatever floating-point error has built up.
        source = max(active, key=lambda number: round(self.owed[number], 9))
        self.owed[source] -= 1
        epoch, position = divmod(self.drawn[source], self._sizes[source])
        order = self._order(source, epoch)
        self.drawn[source] += 1
        return source, int(order[position])

    def upcoming(self) -> Iterator[tuple[int, int]]:
        """Yields what `draw` will return from now on, without changing this mixture."""
        ahead = copy.copy(self)
        ahead.drawn = list(self.drawn)
        ahead._orders = dict(self._orders)
        while True:
            yield ahead.draw()

    def _order(self, source: int, epoch: int) -> NDArray[np.int64]:
        """Returns the order of a source's rows in an epoch, which follows from the seed alone."""
        if source in self._orders:
            cached_epoch, order = self._orders[source]
            if cached_epoch == epoch:
                return order
        rng = np.random.default_rng([self._seed, source, epoch])
        order = rng.permutation(self._sizes[source])
        self._orders[source] = (epoch, order)
        return order
