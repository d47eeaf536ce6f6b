"""Keeps a frozen tower's features for media that comes round again."""

from collections import OrderedDict

from torch import Tensor


class FeatureCache:
    """In host memory, dropping the least recently used beyond a byte limit."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._entries: OrderedDict[bytes, Tensor] = OrderedDict()
        self.size = 0

    def get(self, key: bytes) -> Tensor | None:
        if key in self._entries:
            self._entries.move_to_end(key)
        return self._entries.get(key)

    def add(self, key: bytes, features: Tensor) -> None:
        if key in self._entries or features.nbytes > self._limit:
            return
        self._entries[key] = features.cpu()
        self.size += features.nbytes
        while self.size > self._limit:
            self.size -= self._entries.popitem(last=False)[1].nbytes
