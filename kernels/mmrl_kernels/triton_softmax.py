"""The row operations of the fused head in Triton: one program per token, one read of its logits per kernel."""

# Triton reads these annotations itself, and its decorator has no types.
# mypy: disable-error-code="untyped-decorator"

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmrl_kernels.softmax import BANNED, MASKED_LOGIT, Statistics, Tokens

BLOCK = 4096
WARPS = 8
_BANNED = tl.constexpr(BANNED)
_MASKED_LOGIT = tl.constexpr(MASKED_LOGIT)


@triton.jit
def load_allowed_logits(
    row_logits: tl.tensor, bans: tl.tensor, early: tl.tensor, columns: tl.tensor, VOCABULARY: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    inside = columns < VOCABULARY
    allowed = tl.load(bans + columns, mask=inside, other=_BANNED) + early < _BANNED
    return tl.where(allowed, tl.load(row_logits + columns, mask=inside, other=0.0), _MASKED_LOGIT), allowed


@triton.jit
def statistics_kernel(
    logits: tl.tensor,
    ids: tl.tensor,
    early: tl.tensor,
    bans: tl.tensor,
    found: tl.tensor,
    inverse_temperature: tl.float32,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    row_logits, row_early = logits + row * VOCABULARY, tl.load(early + row)
    peak = tl.full((), _MASKED_LOGIT, tl.float32)
    total = tl.full((), 0.0, tl.float32)  # sum of exp(shifted)
    weighted = tl.full((), 0.0, tl.float32)  # sum of shifted * exp(shifted)
    for start in range(0, VOCABULARY, BLOCK):
        block, allowed = load_allowed_logits(row_logits, bans, row_early, start + tl.arange(0, BLOCK), VOCABULARY)
        new_peak = tl.maximum(peak, tl.max(block))
        drop = (peak - new_peak) * inverse_temperature
        shifted = (block - new_peak) * inverse_temperature
        weights = tl.where(allowed, tl.exp(shifted), 0.0)
        weighted = tl.exp(drop) * (weighted + drop * total) + tl.sum(weights * shifted)
        total = tl.exp(drop) * total + tl.sum(weights)
        peak = new_peak
    chosen, _ = load_allowed_logits(row_logits, bans, row_early, tl.load(ids + row), VOCABULARY)
    log_sum = tl.log(total)
    tl.store(found + 4 * row, peak)
    tl.store(found + 4 * row + 1, log_sum)
    tl.store(found + 4 * row + 2, (chosen - peak) * inverse_temperature - log_sum)
    tl.store(found + 4 * row + 3, log_sum - weighted / total)


@triton.jit
def gradient_kernel(
    logits: tl.tensor,
    ids: tl.tensor,
    early: tl.tensor,
    bans: tl.tensor,
    scalars: tl.tensor,
    d_logits: tl.tensor,
    inverse_temperature: tl.float32,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    peak, log_sum = tl.load(scalars + 5 * row), tl.load(scalars + 5 * row + 1)
    entropy = tl.load(scalars + 5 * row + 2)
    d_logprob, d_entropy = tl.load(scalars + 5 * row + 3), tl.load(scalars + 5 * row + 4)
    block, allowed = load_allowed_logits(logits + row * VOCABULARY, bans, tl.load(early + row), columns, VOCABULARY)
    logprobs = tl.where(allowed, (block - peak) * inverse_temperature - log_sum, 0.0)
    probabilities = tl.where(allowed, tl.exp(logprobs), 0.0)
    chosen = (columns == tl.load(ids + row)).to(tl.float32)
    gradient = d_logprob * (chosen - probabilities) - d_entropy * probabilities * (logprobs + entropy)
    gradient = (gradient * inverse_temperature).to(d_logits.dtype.element_ty)
    tl.store(d_logits + row * VOCABULARY + columns, gradient, mask=columns < VOCABULARY)


class TritonSoftmax:
    """Takes contiguous fp32 logits."""

    def statistics(self, logits: Tensor, tokens: Tokens) -> Statistics:
        rows, vocabulary = logits.shape
        found = logits.new_empty(rows, 4)
        statistics_kernel[(rows,)](
            logits, *_pointers(tokens), found, 1 / tokens.temperature, vocabulary, BLOCK, num_warps=WARPS
        )
        return Statistics(*found.unbind(1))

    def gradient(
        self,
        logits: Tensor,
        tokens: Tokens,
        found: Statistics,
        d_logprob: Tensor,
        d_entropy: Tensor,
        dtype: torch.dtype,
    ) -> Tensor:
        rows, vocabulary = logits.shape
        scalars = torch.stack([found.peak, found.log_sum, found.entropy, d_logprob, d_entropy], dim=1)
        d_logits = logits if dtype == logits.dtype else torch.empty_like(logits, dtype=dtype)
        gradient_kernel[(rows, triton.cdiv(vocabulary, BLOCK))](
            logits, *_pointers(tokens), scalars, d_logits, 1 / tokens.temperature, vocabulary, BLOCK, num_warps=WARPS
        )
        return d_logits


def _pointers(tokens: Tokens) -> tuple[Tensor, Tensor, Tensor]:
    return tokens.ids.contiguous(), tokens.early.contiguous(), tokens.bans.contiguous()
