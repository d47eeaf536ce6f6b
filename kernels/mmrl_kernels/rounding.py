"""Stochastic rounding from float32 to bfloat16."""

import torch
from torch import Tensor

CUT_BITS = 16  # bfloat16 is float32 without these
CUT_MASK = (1 << CUT_BITS) - 1
QUIET_NAN = 0x7FC00000  # a GPU's own NaN has every bit set but the sign, so noise would carry it over into zero
HALF_A_STEP = 1 << (CUT_BITS - 1)  # as the noise, this rounds to the nearest
WIDEST_STEP = 2.0**-7  # between bfloat16's values, as a share of their size
GOLDEN_RATIO = 40503  # 2 ** 16 over the golden ratio, the multiplier of Fibonacci hashing


def round_stochastically(exact: Tensor, noise: Tensor) -> Tensor:
    """Each value is right on average, if `noise` is uniform over `CUT_BITS` bits."""
    bits = exact.view(torch.int32).clamp(max=QUIET_NAN).add_(noise)
    return bits.bitwise_and_(~CUT_MASK).view(torch.float32).to(torch.bfloat16)


def noise_from(values: Tensor) -> Tensor:
    """Hashes bfloat16 values. Unlike a generator's draws, these come again when a layer is recomputed."""
    return values.view(torch.int16).int().mul_(GOLDEN_RATIO).bitwise_and_(CUT_MASK)
