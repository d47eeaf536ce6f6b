"""Routes a vision encoder's attention to our kernels, through transformers' `AttentionInterface`."""

from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from mmrl_kernels.selection import Kernels
from mmrl_kernels.varlen import Segments, Varlen


def install_encoder_attention(model: Any, kernels: Kernels) -> None:
    # Qwen's encoder passes all its windows in one call only if the name holds "flash". The name is set directly,
    # because `set_attn_implementation` would then look for the flash-attn package.
    name = "mmrl_flash_" + "".join(filter(str.isalnum, kernels.attention))
    AttentionInterface.register(name, partial(_encoder_attention, kernels.varlen))
    model.config.vision_config._attn_implementation = name


def _encoder_attention(
    varlen: Varlen, module: Any, query: Tensor, key: Tensor, value: Tensor, *_: None, scaling: float, **options: Any
) -> tuple[Tensor, None]:
    batch, _heads, length, _dim = query.shape
    starts = options.get("cu_seq_lens_q")
    if starts is not None:
        longest = int(options["max_length_q"])
        segments = Segments(starts, starts, longest, longest, causal=False)
    else:
        segments = _tiles(batch, length, query.device)
    query, key, value = (part.transpose(1, 2).flatten(0, 1) for part in (query, key, value))
    return varlen(query, key, value, segments, scaling).unflatten(0, (batch, length)), None


@lru_cache(maxsize=64)
def _tiles(count: int, length: int, device: torch.device) -> Segments:
    return Segments.of([length] * count, [length] * count, causal=False, device=device)
