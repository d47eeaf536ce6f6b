"""What the fast paths must equal, written as plainly as possible."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mmrl_kernels.shared_prompt import GroupShape
from mmrl_kernels.softmax import Tokens


def logprobs_and_entropy(logits: Tensor, tokens: Tokens) -> tuple[Tensor, Tensor]:
    banned = tokens.banned()
    logprobs = (logits / tokens.temperature).masked_fill(banned, -torch.inf).log_softmax(-1)
    entropy = -(logprobs.exp() * logprobs.masked_fill(banned, 0)).sum(-1)
    return logprobs.gather(1, tokens.ids[:, None]).squeeze(1), entropy


def shared_prompt_mask(groups: Sequence[GroupShape]) -> Tensor:
    """`[tokens, tokens]`, true where the row's token may see the column's."""
    blocks = []
    for prompt, completions in groups:
        block = torch.block_diag(*(torch.ones(length, length) for length in (prompt, *completions)))
        block[:, :prompt] = 1
        blocks.append(block.tril())
    mask: Tensor = torch.block_diag(*blocks)
    return mask.bool()


def masked_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> Tensor:
    """Takes and returns `[tokens, heads, dim]`."""
    key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], dim=1) for part in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) * scale
    weights = scores.masked_fill(~mask.to(query.device), -torch.inf).softmax(-1)
    return torch.einsum("hqk,khd->qhd", weights, value)


def rms_norm(rows: Tensor, weight: Tensor, eps: float) -> Tensor:
    return rows / (rows.square().mean(-1, keepdim=True) + eps).sqrt() * weight


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Takes heads as `[tokens, heads, dim]`, and cosines and sines as `[tokens, dim]`."""
    first, second = heads.chunk(2, dim=-1)
    return heads * cos[:, None] + torch.cat([-second, first], dim=-1) * sin[:, None]


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return gate * gate.sigmoid() * up


def relative_error(found: Tensor, expected: Tensor) -> float:
    found, expected = found.detach().cpu().double(), expected.detach().cpu().double()
    return float((found - expected).norm() / expected.norm().clamp(min=1e-30))
