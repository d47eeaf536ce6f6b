"""Decoding attention against one copy of each prompt's keys and values."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from mmrl_kernels.matmul import Matmul

_ALIGNMENT = 16  # tokens; a GPU multiplies ragged lengths slowly


class DecodeCache:
    """Keys and values of a batch of groups. Each prompt starts with one row; rows fork and leave through `select`."""

    def __init__(self, layers: Sequence[tuple[Tensor, Tensor]], prompt_lengths: Sequence[int], matmul: Matmul) -> None:
        """`layers` holds each layer's keys and values for the prompts end to end, as `[tokens, key heads, dim]`."""

        def padded(packed: Tensor) -> Tensor:
            prompts = pad_sequence(list(packed.split(list(prompt_lengths))), batch_first=True)
            return F.pad(prompts.transpose(1, 2), (0, 0, 0, longest - prompts.shape[1])).contiguous()

        sample = layers[0][0]
        rows, longest = len(prompt_lengths), _aligned(max(prompt_lengths))
        lengths = torch.tensor(prompt_lengths, device=sample.device)
        self._group_size = 1  # the most rows that any prompt has
        self._slots = torch.arange(rows, device=sample.device)  # prompt * group_size + place in the group
        self._padding = torch.arange(longest, device=sample.device) >= lengths[:, None]
        self._shared = [[padded(part) for part in layer] for layer in layers]  # [prompts, key heads, tokens, dim]
        shape = (rows, sample.shape[1], _ALIGNMENT, sample.shape[2])
        self._own = [[part.new_zeros(shape) for part in layer] for layer in layers]
        self._matmul = matmul
        self._filled = [0] * len(layers)
        self._place: Tensor | None = None

    def select(self, rows: Tensor) -> None:
        """Goes on with these rows, which are in order and may repeat. A prompt with none left is dropped."""
        owners = self._slots[rows] // self._group_size
        prompts, renumbered, counts = owners.unique_consecutive(return_inverse=True, return_counts=True)
        places = torch.arange(len(rows), device=rows.device) - (counts.cumsum(0) - counts)[renumbered]
        self._group_size = int(counts.max())
        self._slots = renumbered * self._group_size + places
        for layer in self._own:
            layer[:] = [part[rows] for part in layer]
        if len(prompts) < len(self._padding):
            self._padding = self._padding[prompts]
            for layer in self._shared:
                layer[:] = [part[prompts] for part in layer]

    def hold_place(self, place: int, room: int) -> bool:
        """Makes `attend` write at `place` with fixed shapes, as a CUDA graph needs. True if the shapes are new."""
        capacity, device = self._own[0][0].shape[2], self._slots.device
        if is_new := self._place is None or place >= capacity:
            for layer in self._own:
                layer[:] = [F.pad(part, (0, 0, 0, _aligned(room) - capacity)) for part in layer]
            self._place = torch.zeros(1, dtype=torch.long, device=device)
            self._unwritten = torch.ones(_aligned(room), dtype=torch.bool, device=device)
        assert self._place is not None
        self._place.fill_(place)
        self._unwritten[: place + 1].fill_(False)
        return is_new

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Appends one token to every row. Takes and returns `[rows, heads, dim]`."""
        own_keys, own_values = self._append(layer, key, value)
        shared_keys, shared_values = self._shared[layer]
        query = query.unflatten(1, (key.shape[1], -1))  # [rows, key heads, queries per key head, dim]
        shared_scores = self._matmul(self._by_prompt(query), shared_keys.mT)
        shared_scores.masked_fill_(self._padding[:, None, None], -torch.inf)
        own_scores = self._matmul(query, own_keys.mT)
        if self._place is not None:
            own_scores.masked_fill_(self._unwritten, -torch.inf)
        scores = torch.cat([self._by_row(shared_scores), own_scores], dim=-1)
        weights = scores.mul_(scale).softmax(-1).to(value.dtype)
        shared_weights, own_weights = weights.split([shared_keys.shape[2], own_keys.shape[2]], dim=-1)
        output = self._by_row(self._matmul(self._by_prompt(shared_weights), shared_values))
        return (output + self._matmul(own_weights, own_values)).flatten(1, 2).to(value.dtype)

    def _append(self, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        if self._place is not None:
            keys, values = self._own[layer]
            return keys.index_copy_(2, self._place, key[:, :, None]), values.index_copy_(
                2, self._place, value[:, :, None]
            )
        filled = self._filled[layer]
        if filled == self._own[layer][0].shape[2]:
            self._own[layer] = [F.pad(part, (0, 0, 0, filled)) for part in self._own[layer]]
        keys, values = self._own[layer]
        keys[:, :, filled], values[:, :, filled] = key, value
        self._filled[layer] += 1
        return keys[:, :, : filled + 1], values[:, :, : filled + 1]

    def _by_prompt(self, rows: Tensor) -> Tensor:
        """`[rows, heads, n, x]` to `[prompts, heads, group_size * n, x]`, with zeros where a row has left."""
        slots = len(self._padding) * self._group_size
        if len(rows) < slots:
            rows = rows.new_zeros(slots, *rows.shape[1:]).index_copy_(0, self._slots, rows)
        return torch.unflatten(rows, 0, (-1, self._group_size)).transpose(1, 2).flatten(2, 3)

    def _by_row(self, prompts: Tensor) -> Tensor:
        rows = torch.unflatten(prompts, 2, (self._group_size, -1)).transpose(1, 2).flatten(0, 1)
        return rows if len(rows) == len(self._slots) else rows[self._slots]


def _aligned(tokens: int) -> int:
    return -(-tokens // _ALIGNMENT) * _ALIGNMENT
