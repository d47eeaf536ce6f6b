"""What the updates on one rollout share."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from mmrl.learner.packing import Piece, Rollout


class TokenValues:
    """One value for each trained token. They go by completion, since running out of memory changes the packing."""

    def __init__(self, batches: Sequence[Sequence[Piece]], values: Sequence[Tensor]) -> None:
        keys, sizes = zip(*(entry for batch in batches for entry in _entries(batch)), strict=True)
        self._values = dict(zip(keys, torch.cat(list(values)).split(list(sizes)), strict=True))

    def of(self, batch: Sequence[Piece]) -> Tensor:
        return torch.cat([self._values[key] for key, _ in _entries(batch)])


@dataclass
class Lesson:
    rollouts: Sequence[Rollout]  # that this rank trains on
    tokens: int  # of all ranks, as is `completions`. Skipped ones count, so that skipping them changes nothing
    completions: int
    separate: int  # the tokens that a pass for each of this rank's completions would take
    batches: list[list[Piece]] = field(default_factory=list)
    passes: int = 0
    old_logprobs: TokenValues | None = None
    reference_logprobs: TokenValues | None = None


def _entries(batch: Sequence[Piece]) -> Iterator[tuple[object, int]]:
    for piece in batch:
        for completion in piece.completions:
            yield (piece.prompt, completion.sampled), completion.rows
