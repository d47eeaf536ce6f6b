"""Draws tokens by inverting each row's distribution at a given uniform number."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from mmrl_kernels.softmax import BANNED


@dataclass(frozen=True)
class Distribution:
    """The next token's distribution for each row of logits."""

    logits: Tensor  # fp32 [rows, vocabulary]
    too_short: Tensor  # int8 [rows]: 1 where the completion may not end yet
    bans: Tensor  # int8 [vocabulary]
    temperature: float  # 0 is greedy, with the log-probs of temperature 1


class SampleTokens(Protocol):
    def __call__(
        self, distribution: Distribution, uniforms: Tensor, rows: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Returns a token and its log-prob for each uniform number, from its row in `rows`, or else from its own row.

        Where the logits are not finite, the token is still inside the vocabulary, and its log-prob is NaN.
        """


def torch_sample(distribution: Distribution, uniforms: Tensor, rows: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Runs on any device."""
    bans = distribution.bans
    banned = bans + distribution.too_short[:, None] >= BANNED
    logits = distribution.logits.float() / (distribution.temperature or 1.0)
    logprobs = logits.masked_fill_(banned, -torch.inf).log_softmax(-1)
    sources = torch.arange(len(uniforms), device=uniforms.device) if rows is None else rows
    if distribution.temperature:
        # In float64, so that the rarest tokens keep their share and a banned one gets none by rounding.
        totals = logprobs.exp().cumsum(-1, dtype=uniforms.dtype)
        ids = _search(totals, rows, uniforms * totals[sources, -1]).clamp_(max=len(bans) - 1)
    else:
        ids = logprobs.argmax(-1)[sources]
    return ids, logprobs[sources, ids]


def _search(totals: Tensor, rows: Tensor | None, values: Tensor) -> Tensor:
    """Finds where each value falls in its row of `totals`. A row that completions share is not copied for each."""
    if rows is None:
        return torch.searchsorted(totals, values[:, None], right=True).squeeze(1)
    places = torch.searchsorted(totals, values.expand(len(totals), -1).contiguous(), right=True)
    return places.gather(0, rows[None]).squeeze(0)
