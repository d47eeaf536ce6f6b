"""Packs groups into micro-batches under a token budget."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mmrl.inference.sampling import Sampled
from mmrl.models.family import EncodedPrompt
from mmrl_kernels.transfer import upload


@dataclass(frozen=True)
class Rollout:
    """A group as the training pass sees it."""

    prompt: EncodedPrompt
    completions: Sequence[Sampled]
    advantages: Sequence[float]


@dataclass(frozen=True)
class Distinct:
    """A completion that is computed once for all its copies in a group."""

    sampled: Sampled
    copies: Counter[float]  # by advantage: a judge may score equal texts differently

    @property
    def fed(self) -> tuple[int, ...]:
        """The last token predicts nothing, so the model never reads it."""
        return self.sampled.ids[:-1]

    @property
    def rows(self) -> int:
        """In the loss."""
        return sum(self.sampled.trained) * len(self.copies)


@dataclass
class Piece:
    """A prompt with some or all of its completions."""

    prompt: EncodedPrompt
    completions: list[Distinct] = field(default_factory=list)
    last: bool = False  # of its group
    is_filler: bool = False

    def __len__(self) -> int:
        return len(self.prompt) + sum(len(completion.sampled.ids) - 1 for completion in self.completions)


@dataclass(frozen=True)
class LossRows:
    """One entry for each trained token."""

    index: Tensor  # its place among the tokens of the micro-batch's completions, in host memory
    ids: Tensor
    offsets: Tensor  # its place in its completion
    advantages: Tensor
    copies: Tensor
    sampler_logprobs: Tensor
    sequences: Tensor  # the number of its completion, counted anew for each advantage
    lengths: Tensor  # the trained tokens of its completion
    fresh: Tensor
    replayed: Tensor


def pack(rollouts: Sequence[Rollout], budget: int, skip_zero_advantage: bool) -> list[list[Piece]]:
    """Only a prompt with a single completion can exceed the budget, since nothing is ever cut."""
    batches: list[list[Piece]] = []
    for rollout in rollouts:
        pieces = _split(rollout.prompt, _distinct(rollout, skip_zero_advantage), budget)
        for piece in pieces:
            # A split group's pieces stay in order and side by side, so its tower activations are soon released.
            open_batches = batches if len(pieces) == 1 else []
            home = next((batch for batch in open_batches if sum(map(len, batch)) + len(piece) <= budget), None)
            if home is None:
                batches.append(home := [])
            home.append(piece)
    return batches


def _distinct(rollout: Rollout, skip_zero_advantage: bool) -> list[Distinct]:
    found: dict[object, Distinct] = {}
    for sampled, advantage in zip(rollout.completions, rollout.advantages, strict=True):
        if any(sampled.trained) and (advantage or not skip_zero_advantage):
            key = sampled.ids, sampled.trained, sampled.origin
            found.setdefault(key, Distinct(sampled, Counter())).copies[advantage] += 1
    return list(found.values())


def _split(prompt: EncodedPrompt, completions: list[Distinct], budget: int) -> list[Piece]:
    """Makes as few pieces as the budget allows, and makes them even, since the largest decides the peak memory."""
    pieces = _fill(prompt, completions, budget)
    if len(pieces) > 1:
        fewest = len(pieces)
        even = bisect_left(range(budget), True, key=lambda tokens: len(_fill(prompt, completions, tokens)) <= fewest)
        pieces = _fill(prompt, completions, even)
    if pieces:
        pieces[-1].last = True
    return pieces


def _fill(prompt: EncodedPrompt, completions: list[Distinct], budget: int) -> list[Piece]:
    pieces: list[Piece] = []
    for completion in completions:
        if not pieces or (completion.fed and len(pieces[-1]) + len(completion.fed) > budget):
            pieces.append(Piece(prompt))
        pieces[-1].completions.append(completion)
    return pieces


def loss_rows(batch: Sequence[Piece], device: torch.device) -> LossRows:
    columns: dict[str, list[Any]] = defaultdict(list)
    start = 0
    sequence = 0
    for completion in (completion for piece in batch for completion in piece.completions):
        sampled = completion.sampled
        offsets = np.flatnonzero(sampled.trained)
        for advantage, copies in completion.copies.items():
            values = {
                "index": start + offsets,
                "ids": np.array(sampled.ids)[offsets],
                "offsets": offsets,
                "advantages": np.float32(advantage),
                "copies": copies,
                "sampler_logprobs": np.array(sampled.logprobs, np.float32)[offsets],
                "sequences": sequence,
                "lengths": len(offsets),
                "fresh": sampled.origin == "fresh",
                "replayed": sampled.origin == "replayed",
            }
            for name, value in values.items():
                columns[name].append(np.full(len(offsets), value))
            sequence += 1
        start += len(sampled.ids)
    joined = {name: torch.from_numpy(np.concatenate(parts)) for name, parts in columns.items()}
    index = joined.pop("index")
    return LossRows(index, **{name: upload(column, device) for name, column in joined.items()})
