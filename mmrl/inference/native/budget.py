"""Says how much of the device's free memory the sampler's cache may take."""

import psutil
import torch

from mmrl.models.activations import FP32_BYTES, layer_bytes
from mmrl.models.family import Family

_ENCODER_BYTES = 3 << 29  # for one batch of the vision encoder, and the CUDA graphs
_USABLE_SHARE = 0.9  # the rest is for the allocator's gaps, and for the features of media that comes later
_HOST_SHARE = 0.5  # other programs need the rest


def cache_budget(family: Family, free: float, workspace: float) -> float:
    """Returns the bytes that the cache may have, out of `free`, which includes those that it has now."""
    # The workspace is a generous estimate, so it must not leave a small model without any cache.
    return max(free - workspace, free / 4) * _cache_share(family)


def memory_for_cache(family: Family, cache: float, workspace: float) -> float:
    """Returns the free bytes with which `cache_budget` allows a cache of this size."""
    return workspace + cache / _cache_share(family)


def workspace_bytes(family: Family, rows: int, prefill_tokens: int, dtype_bytes: int) -> float:
    """Estimates what a rollout needs beside its cache: one layer's activations in a prefill, and the rows' logits."""
    text_config = family.architecture.get_text_config()
    logits = 2 * rows * text_config.vocab_size * FP32_BYTES
    return float(_ENCODER_BYTES + prefill_tokens * layer_bytes(text_config, dtype_bytes) + logits)


def reread_cost(family: Family) -> float:
    """Returns what a cached token costs in a prefill that copies out its keys and values, as a share of a new one."""
    widest = max(2 * shape.key_heads * shape.head_size for shape in family.shapes.attention.values())
    return widest / layer_bytes(family.architecture.get_text_config(), dtype_bytes=1)


def free_bytes(device: torch.device) -> float:
    """Returns the bytes that new tensors can take."""
    if device.type != "cuda":
        return float(_HOST_SHARE * psutil.virtual_memory().available)
    unreserved, total = torch.cuda.mem_get_info(device)
    allowed = torch.cuda.get_per_process_memory_fraction(device) * total
    within_reach = min(unreserved + torch.cuda.memory_reserved(device), allowed)
    # The allocator cannot give back a block of which a part is in use.
    stranded = torch.cuda.memory_stats(device).get("inactive_split_bytes.all.current", 0)
    return float(within_reach - torch.cuda.memory_allocated(device) - stranded)


def _cache_share(family: Family) -> float:
    """While the cache grows, one of its layers exists twice."""
    layers = len(family.shapes.cached)
    return _USABLE_SHARE * layers / (layers + 1)
