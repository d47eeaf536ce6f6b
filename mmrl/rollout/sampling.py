"""Chooses tokens. Only the settings here apply; a checkpoint's generation defaults never do."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from mmrl_kernels.softmax import BANNED


@dataclass(frozen=True)
class Sampled:
    """One completion, as the tokens that were drawn."""

    ids: tuple[int, ...]  # with the end token, if one was drawn
    logprobs: tuple[float, ...]  # under the sampler
    trained: tuple[bool, ...]  # false for tokens that the policy did not write
    truncated: bool


@dataclass(frozen=True)
class Sampling:
    group_size: int
    max_new_tokens: int
    min_new_tokens: int
    temperature: float  # 0 is greedy
    generator: torch.Generator

    def draw(self, logits: Tensor, rows: Tensor, bans: Tensor, length: int) -> tuple[Tensor, Tensor]:
        """The next token and its log-prob for completions of `length` tokens, each from its row of `logits`."""
        banned = bans + (length < self.min_new_tokens) >= BANNED
        logprobs = (logits.float() / (self.temperature or 1.0)).masked_fill_(banned, -torch.inf).log_softmax(-1)
        if logprobs[:, 0].isnan().any():
            raise FloatingPointError("the model's logits are not finite; lower train.learning_rate")
        if self.temperature:
            ids = torch.multinomial(logprobs.exp()[rows], 1, generator=self.generator).squeeze(1)
        else:
            ids = logprobs.argmax(-1)[rows]
        return ids, logprobs[rows, ids]


def finish(ids: Sequence[int], logprobs: Sequence[float], end_ids: Sequence[int]) -> Sampled:
    """Keeps the tokens up to and including the first end token."""
    length = next((number + 1 for number, token in enumerate(ids) if token in end_ids), len(ids))
    return Sampled(tuple(ids[:length]), tuple(logprobs[:length]), (True,) * length, ids[length - 1] not in end_ids)
