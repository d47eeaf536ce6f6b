"""Runs a language model's own modules over packed tokens, with fused elementwise kernels and no wait for the GPU."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from mmrl_kernels.elementwise import Elementwise, Rotary, rotate
from mmrl_kernels.paged_cache import AttentionShape

# (layer, query, key, value, scale) -> output, each tensor `[tokens, heads, head size]`.
Attend = Callable[[int, Tensor, Tensor, Tensor, float], Tensor]
_TEXT_MODELS = {"llama", "mistral", "qwen2", "qwen3", "qwen2_vl_text", "qwen2_5_vl_text", "qwen3_vl_text"}


@dataclass(frozen=True)
class MediaRows:
    """The vision encoder's features, and the tokens that they belong to."""

    tokens: Tensor
    # The first replaces those tokens' embeddings. Each further one is added after one more layer (Qwen3's DeepStack).
    features: Sequence[Tensor]


def has_plain_layers(text_config: Any) -> bool:
    """Tells whether the layers are Llama's: RMS norm, rotary full attention and SwiGLU."""
    layer_types = getattr(text_config, "layer_types", None)
    if layer_types:
        attends_to_all = set(layer_types) == {"full_attention"}
    else:
        attends_to_all = not getattr(text_config, "sliding_window", None)
    return text_config.model_type in _TEXT_MODELS and text_config.hidden_act == "silu" and attends_to_all


def attention_shape(text_config: Any) -> AttentionShape:
    heads = text_config.num_attention_heads
    key_heads = getattr(text_config, "num_key_value_heads", None) or heads
    head_size = getattr(text_config, "head_dim", None) or text_config.hidden_size // heads
    return AttentionShape(heads, key_heads, head_size)


def rotary_embedding(decoder: Any, hidden: Tensor, position_ids: Tensor) -> Rotary:
    cos, sin = decoder.rotary_emb(hidden, position_ids)
    return Rotary(cos[0].contiguous(), sin[0].contiguous())


def run_decoder(
    decoder: Any,
    ids: Tensor,
    position_ids: Tensor,
    media: MediaRows | None,
    attend: Attend,
    read: Tensor,
    elementwise: Elementwise,
) -> Tensor:
    """Returns the final hidden states of the tokens at `read`. The last layer finishes no others."""
    hidden: Tensor = decoder.embed_tokens(ids)
    rotary = rotary_embedding(decoder, hidden, position_ids)
    for number, layer in enumerate(decoder.layers):
        if media and number == 0:
            hidden = hidden.index_copy(0, media.tokens, media.features[0])
        elif media and number < len(media.features):
            hidden = hidden.index_add(0, media.tokens, media.features[number])
        is_last = number == len(decoder.layers) - 1
        arguments = layer, hidden, rotary, attend, read if is_last else None, elementwise
        if layer.gradient_checkpointing and torch.is_grad_enabled():
            hidden = checkpoint(_run_layer, *arguments, use_reentrant=False, preserve_rng_state=False)
        else:
            hidden = _run_layer(*arguments)
    normed: Tensor = decoder.norm(hidden)
    return normed


def _run_layer(
    layer: Any, hidden: Tensor, rotary: Rotary, attend: Attend, read: Tensor | None, elementwise: Elementwise
) -> Tensor:
    """Calls every module that has weights, since LoRA and ZeRO-3 act around those calls."""
    attention = layer.self_attn
    heads = len(hidden), -1, attention.head_dim
    normed = layer.input_layernorm(hidden)
    query = attention.q_proj(normed).view(heads)
    key = attention.k_proj(normed).view(heads)
    value = attention.v_proj(normed).view(heads)
    if hasattr(attention, "q_norm"):
        query = attention.q_norm(query)
        key = attention.k_norm(key)
    query = rotate(query, rotary, elementwise)
    key = rotate(key, rotary, elementwise)
    attended = attend(attention.layer_idx, query, key, value, attention.scaling).flatten(1)
    if read is not None:
        attended = attended.index_select(0, read)
        hidden = hidden.index_select(0, read)
    normed, hidden = layer.post_attention_layernorm(attention.o_proj(attended), hidden)
    output: Tensor = hidden + layer.mlp(normed)
    return output
