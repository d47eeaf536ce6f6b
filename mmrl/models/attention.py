"""Routes a transformers model's attention to our kernels, through its `AttentionInterface`."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from mmrl_kernels.selection import Kernels
from mmrl_kernels.varlen import Segments, Varlen

# (layer, query, key, value, scale) -> output, each tensor `[tokens, heads, dim]`.
# The caller of the language model passes one as `attend=`, and transformers hands it down to every layer.
Attend = Callable[[int, Tensor, Tensor, Tensor, float], Tensor]


def install_attention(model: Any, kernels: Kernels) -> None:
    # Qwen's tower passes all its windows in one call only if the name holds "flash". The name is set directly,
    # because `set_attn_implementation` would then look for the flash-attn package.
    tower = "mmrl_flash_" + "".join(filter(str.isalpha, kernels.attention))
    AttentionInterface.register(tower, partial(_tower_attention, kernels.varlen))
    AttentionInterface.register("mmrl_decoder", _decoder_attention)
    model.config.vision_config._attn_implementation = tower
    model.config.text_config._attn_implementation = "mmrl_decoder"


def _decoder_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, scaling: float, attend: Attend, **_: Any
) -> tuple[Tensor, None]:
    return attend(module.layer_idx, *_packed(query, key, value), scaling)[None], None


def _tower_attention(
    varlen: Varlen, module: Any, query: Tensor, key: Tensor, value: Tensor, *_: None, scaling: float, **options: Any
) -> tuple[Tensor, None]:
    batch, _heads, length, _dim = query.shape
    if (starts := options.get("cu_seq_lens_q")) is not None:
        longest = int(options["max_length_q"])
        segments = Segments(starts, starts, longest, longest, causal=False)
    else:
        segments = _tiles(batch, length, query.device)
    return varlen(*_packed(query, key, value), segments, scaling).unflatten(0, (batch, length)), None


@lru_cache(maxsize=64)
def _tiles(count: int, length: int, device: torch.device) -> Segments:
    return Segments.of([length] * count, [length] * count, causal=False, device=device)


def _packed(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    query, key, value = (part.transpose(1, 2).flatten(0, 1) for part in (query, key, value))
    return query, key, value
