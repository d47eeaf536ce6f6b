"""The sampler's KV cache: pages of a few tokens, which sequences take and give back."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from mmrl_kernels.transfer import upload

PAGE_SIZE = 32  # tokens
SCRATCH_PAGE = 0  # takes the writes of the rows that only pad a batch
_GROWTH = 1.25


@dataclass(frozen=True)
class AttentionShape:
    heads: int
    key_heads: int
    head_size: int

    @property
    def queries_per_key(self) -> int:
        return self.heads // self.key_heads


@dataclass(eq=False)
class CachedSequence:
    """Says where a run of tokens has its keys and values."""

    pages: list[int] = field(default_factory=list)
    length: int = 0  # tokens written so far

    def slots(self, start: int, stop: int) -> Tensor:
        """Returns the cache's slots of the tokens from `start` to `stop`, in host memory."""
        tokens = torch.arange(start, stop)
        return torch.tensor(self.pages, dtype=torch.long)[tokens // PAGE_SIZE] * PAGE_SIZE + tokens % PAGE_SIZE

    def slot(self, token: int) -> int:
        return self.pages[token // PAGE_SIZE] * PAGE_SIZE + token % PAGE_SIZE


@dataclass(eq=False)
class CachedRow:
    """One completion. It attends to a prompt that its whole group shares, and then to its own tokens."""

    prompt: CachedSequence
    own: CachedSequence


class PagedCache:
    """Holds a tensor `[slots, 2, key heads, head size]` for each layer, with keys at 0 and values at 1.

    The Triton kernels read a layer's address from `addresses`, which itself never moves. So the cache can grow, or be
    freed during training, and the CUDA graphs that use it stay valid.
    """

    def __init__(self, layer_count: int, shape: AttentionShape, device: torch.device, dtype: torch.dtype) -> None:
        self.shape = shape
        self.device = device
        self.layers = [
            torch.empty(0, 2, shape.key_heads, shape.head_size, device=device, dtype=dtype) for _ in range(layer_count)
        ]
        self.addresses = torch.zeros(layer_count, dtype=torch.int64, device=device)
        self._page_count = 0
        self._most_pages = 0
        self._free: list[int] = []

    @property
    def nbytes(self) -> int:
        return sum(layer.nbytes for layer in self.layers)

    @property
    def pages_in_use(self) -> int:
        return max(0, self._page_count - 1) - len(self._free)

    def reserve(self, sequences: Sequence[CachedSequence], more_tokens: Sequence[int]) -> None:
        """Gives each sequence the pages for so many more tokens."""
        missing = [
            max(0, -(-(sequence.length + tokens) // PAGE_SIZE) - len(sequence.pages))
            for sequence, tokens in zip(sequences, more_tokens, strict=True)
        ]
        if sum(missing) > len(self._free):
            self._grow(1 + self.pages_in_use + sum(missing))
        for sequence, count in zip(sequences, missing, strict=True):
            sequence.pages.extend(self._free.pop() for _ in range(count))

    def free(self, sequence: CachedSequence) -> None:
        self._free.extend(sequence.pages)
        sequence.pages = []
        sequence.length = 0

    def free_all(self) -> None:
        """Takes every page back, and keeps the memory."""
        self._free = list(range(self._page_count - 1, SCRATCH_PAGE, -1))

    def release_memory(self) -> None:
        """Frees the tensors too. The next `reserve` goes straight back to the largest size so far."""
        self.layers = [layer.new_empty(0, *layer.shape[1:]) for layer in self.layers]
        self._page_count = 0
        self._free = []

    def write(self, layer: int, slots: Tensor, key: Tensor, value: Tensor) -> None:
        self.layers[layer].index_copy_(0, slots, torch.stack([key, value], dim=1))

    def read(self, layer: int, slots: Tensor) -> tuple[Tensor, Tensor]:
        found = self.layers[layer].index_select(0, slots)
        return found[:, 0], found[:, 1]

    def copy(self, sources: Tensor, targets: Tensor) -> None:
        """Copies slots in every layer."""
        for layer in self.layers:
            layer.index_copy_(0, targets, layer.index_select(0, sources))

    def _grow(self, needed: int) -> None:
        page_count = max(needed, int(_GROWTH * self._page_count), self._most_pages)
        slots_in_use = self._page_count * PAGE_SIZE
        try:
            # One layer at a time, so that the old and the new cache never both exist in full.
            for number, old in enumerate(self.layers):
                self.layers[number] = old.new_empty(page_count * PAGE_SIZE, *old.shape[1:])
                self.layers[number][:slots_in_use] = old[:slots_in_use]
        finally:  # even if memory ran out half-way, the kernels must not keep the address of a freed layer
            addresses = torch.tensor([layer.data_ptr() for layer in self.layers])
            self.addresses.copy_(upload(addresses, self.device))
        first_new = max(self._page_count, SCRATCH_PAGE + 1)
        self._free[:0] = range(page_count - 1, first_new - 1, -1)
        self._page_count = page_count
        self._most_pages = page_count
