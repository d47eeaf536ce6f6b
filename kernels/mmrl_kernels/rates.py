"""Measures how fast a device multiplies matrices."""

import time
from collections.abc import Callable
from functools import cache, partial

import torch
import torch.nn.functional as F

from mmrl_kernels.linear import linear

_LARGEST_SIDE = 8192
_TRIES = 3


@cache
@torch.no_grad()
def matmul_rate(device: torch.device, dtype: torch.dtype, seconds: float = 0.01) -> float:
    """Returns FLOPs a second: the best of torch's matmul and ours, on random squares that take about `seconds`."""
    generator = torch.Generator(device).manual_seed(0)
    best = 0.0
    side = 256
    while side <= _LARGEST_SIDE:
        left, right = torch.randn(2, side, side, generator=generator, device=device, dtype=dtype)
        products = [partial(product, left, right) for product in (F.linear, linear)]
        fastest = min(_seconds(product, device) for product in products for _ in range(_TRIES))
        best = max(best, 2 * side**3 / fastest)
        if 4 * fastest > seconds:
            break
        side *= 2
    return best


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    wait = torch.get_device_module(device).synchronize
    wait()
    start = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - start
