"""The order in which weighted sources are trained on."""

import copy
from collections.abc import Iterator, Sequence

import numpy as np


class Mixture:
    """Each source gets its weight's share of the draws, and is reshuffled each time it runs out.

    The order depends only on the sizes, the weights and the seed, and `drawn` is all there is to resume from.
    """

    def __init__(self, sizes: Sequence[int], weights: Sequence[float], seed: int) -> None:
        self._sizes, self._weights, self._seed = sizes, weights, seed
        self._orders: dict[int, tuple[int, np.typing.NDArray[np.int64]]] = {}
        self.drawn = [0] * len(sizes)

    def draw(self) -> tuple[int, int]:
        """The next source's number, and its row's."""
        source = min(range(len(self.drawn)), key=lambda each: (self.drawn[each] + 0.5) / self._weights[each])
        epoch, position = divmod(self.drawn[source], self._sizes[source])
        if source not in self._orders or self._orders[source][0] != epoch:
            order = np.random.default_rng([self._seed, source, epoch]).permutation(self._sizes[source])
            self._orders[source] = epoch, order
        self.drawn[source] += 1
        return source, int(self._orders[source][1][position])

    def upcoming(self) -> Iterator[tuple[int, int]]:
        """What `draw` will give, without drawing it."""
        ahead = copy.copy(self)
        ahead.drawn, ahead._orders = list(self.drawn), dict(self._orders)
        while True:
            yield ahead.draw()
