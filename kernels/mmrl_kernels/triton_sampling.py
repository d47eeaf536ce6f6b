"""Token sampling in Triton, with one fp32 pass over the vocabulary.

The first kernel sums each block of the vocabulary. The second picks a block from those sums, and then a token inside
it. Only these two short searches are in float64, which keeps a rare token's share beside a likely one.
"""

# Triton reads these annotations itself, and its decorator has no types.
# mypy: disable-error-code="untyped-decorator"

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmrl_kernels.sampling import Distribution
from mmrl_kernels.triton_softmax import load_allowed_logits

_BLOCK = 2048


@triton.jit(do_not_specialize_on_alignment=["too_short"])
def block_sums_kernel(
    logits: tl.tensor,
    too_short: tl.tensor,
    bans: tl.tensor,
    peaks: tl.tensor,
    sums: tl.tensor,
    inverse_temperature: tl.float32,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    block = tl.program_id(1)
    tokens = block * BLOCK + tl.arange(0, BLOCK)
    values, allowed = load_allowed_logits(logits + row * VOCABULARY, bans, tl.load(too_short + row), tokens, VOCABULARY)
    peak = tl.max(values)
    weights = tl.where(allowed, tl.exp((values - peak) * inverse_temperature), 0.0)
    tl.store(peaks + row * tl.num_programs(1) + block, peak)
    tl.store(sums + row * tl.num_programs(1) + block, tl.sum(weights))


@triton.jit
def _invert(weights: tl.tensor, share: tl.tensor, COUNT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns the entry in which that share of the total weight falls, and how far into the entry it falls."""
    entries = tl.arange(0, COUNT)
    wide = weights.to(tl.float64)
    ends = tl.cumsum(wide, axis=0)
    target = share * tl.sum(wide)
    # Rounding must never choose an entry of no weight, nor run past the last one that has some.
    last_possible = tl.max(tl.where(weights > 0, entries, 0))
    chosen = tl.min(tl.where((weights > 0) & (ends > target), entries, last_possible))
    weight = tl.sum(tl.where(entries == chosen, wide, 0.0))
    before = tl.sum(tl.where(entries < chosen, wide, 0.0))
    return chosen, (target - before) / weight


@triton.jit(do_not_specialize_on_alignment=["too_short", "uniforms"])
def draw_kernel(
    logits: tl.tensor,
    too_short: tl.tensor,
    bans: tl.tensor,
    peaks: tl.tensor,
    sums: tl.tensor,
    uniforms: tl.tensor,
    rows: tl.tensor,
    ids: tl.tensor,
    logprobs: tl.tensor,
    inverse_temperature: tl.float32,
    HAS_ROWS: tl.constexpr,
    GREEDY: tl.constexpr,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_COUNT: tl.constexpr,
    PADDED_COUNT: tl.constexpr,
) -> None:
    draw = tl.program_id(0)
    row = tl.load(rows + draw) if HAS_ROWS else draw.to(tl.int64)
    blocks = tl.arange(0, PADDED_COUNT)
    block_peaks = tl.load(peaks + row * BLOCK_COUNT + blocks, mask=blocks < BLOCK_COUNT, other=float("-inf"))
    block_sums = tl.load(sums + row * BLOCK_COUNT + blocks, mask=blocks < BLOCK_COUNT, other=0.0)
    peak = tl.max(block_peaks)
    block_weights = block_sums * tl.exp((block_peaks - peak) * inverse_temperature)
    if GREEDY:
        block = tl.min(tl.where(block_peaks == peak, blocks, BLOCK_COUNT - 1))
    else:
        block, share = _invert(block_weights, tl.load(uniforms + draw), PADDED_COUNT)

    tokens = block * BLOCK + tl.arange(0, BLOCK)
    values, allowed = load_allowed_logits(logits + row * VOCABULARY, bans, tl.load(too_short + row), tokens, VOCABULARY)
    if GREEDY:
        token = tl.min(tl.where(values == peak, tokens, VOCABULARY - 1))
    else:
        weights = tl.where(allowed, tl.exp((values - tl.max(values)) * inverse_temperature), 0.0)
        place, _ = _invert(weights, share, BLOCK)
        token = block * BLOCK + place
    logit = tl.sum(tl.where(tokens == token, values, 0.0))
    tl.store(ids + draw, token)
    tl.store(logprobs + draw, (logit - peak) * inverse_temperature - tl.log(tl.sum(block_weights)))


def triton_sample(distribution: Distribution, uniforms: Tensor, rows: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Draws the tokens that `torch_sample` draws, except where rounding tips a draw to the neighbouring token."""
    logits = distribution.logits.contiguous()
    row_count, vocabulary = logits.shape
    block_count = triton.cdiv(vocabulary, _BLOCK)
    inverse_temperature = 1 / (distribution.temperature or 1.0)
    peaks = logits.new_empty(row_count, block_count)
    sums = logits.new_empty(row_count, block_count)
    shared = logits, distribution.too_short.contiguous(), distribution.bans, peaks, sums
    block_sums_kernel[(row_count, block_count)](*shared, inverse_temperature, vocabulary, _BLOCK)

    ids = logits.new_empty(len(uniforms), dtype=torch.long)
    logprobs = logits.new_empty(len(uniforms))
    draw_kernel[(len(uniforms),)](
        *shared,
        uniforms.contiguous(),
        ids if rows is None else rows,
        ids,
        logprobs,
        inverse_temperature,
        HAS_ROWS=rows is not None,
        GREEDY=not distribution.temperature,
        VOCABULARY=vocabulary,
        BLOCK=_BLOCK,
        BLOCK_COUNT=block_count,
        PADDED_COUNT=triton.next_power_of_2(block_count),
        num_warps=8,
    )
    return ids, logprobs
