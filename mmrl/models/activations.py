"""Counts the bytes of a language model's activations, from its shape alone."""

import math
from dataclasses import dataclass
from typing import Any

from mmrl.models.family import Family
from mmrl.models.flops import expert_width
from mmrl_kernels.paged_cache import AttentionShape
from mmrl_kernels.recurrence import CHUNK, DeltaShape

FP32_BYTES = 4


@dataclass(frozen=True)
class Activations:
    """The bytes that a training pass holds at its peak."""

    per_token: float
    per_copied_key: float  # each completion attends to a copy of its prompt's keys and values
    per_completion: float  # in a gated-delta layer, each starts from a copy of its prompt's state

    @classmethod
    def of(cls, family: Family, dtype_bytes: int, checkpointing: bool) -> "Activations":
        text_config = family.architecture.get_text_config()
        attention = family.shapes.attention.values()
        recurrence = family.shapes.recurrence.values()

        def held(by_layer: list[float]) -> float:
            """With checkpointing, only one layer holds more than its input."""
            return max(by_layer, default=0) if checkpointing else sum(by_layer)

        keys = held([2 * shape.key_heads * shape.head_size * dtype_bytes for shape in attention])
        keys += max(_key_gradient_bytes(shape, dtype_bytes) for shape in attention)
        layers = text_config.num_hidden_layers
        token = held([layer_bytes(text_config, dtype_bytes)] * layers)
        token += held([_convolution_bytes(shape, dtype_bytes) + _chunk_bytes(shape) for shape in recurrence])
        if checkpointing:
            token += layers * text_config.hidden_size * dtype_bytes
        # A completion's last chunk is half padding on average.
        states = held(
            [math.prod(shape.matrices) * FP32_BYTES + CHUNK / 2 * _chunk_bytes(shape) for shape in recurrence]
        )
        return cls(token + keys, keys, states)

    def copy_cost(self, prompt_tokens: int) -> float:
        """Returns the number of tokens that take as much memory as one completion's copy of its prompt."""
        return (prompt_tokens * self.per_copied_key + self.per_completion) / self.per_token


def layer_bytes(text_config: Any, dtype_bytes: int) -> float:
    """Counts what a layer keeps of a token besides its keys and values.

    That is each norm's input and output, the query, the attention's output, and the MLP's gate, up and product.
    """
    return float(dtype_bytes * (6 * text_config.hidden_size + _mlp_values(text_config)))


def _mlp_values(text_config: Any) -> int:
    """Counts what a layer's MLPs keep of a token. Each of its experts also has its own input and output."""
    routed = expert_width(text_config)
    dense = getattr(text_config, "shared_expert_intermediate_size", None)
    if not routed or getattr(text_config, "enable_moe_block", False):  # Gemma 4 has an MLP beside its experts
        dense = getattr(text_config, "intermediate_size", None) or 4 * text_config.hidden_size
    chosen = routed // text_config.moe_intermediate_size if routed else 0
    return int(3 * (routed + (dense or 0)) + 2 * chosen * text_config.hidden_size)


def _key_gradient_bytes(shape: AttentionShape, dtype_bytes: int) -> float:
    """FlashAttention 2 finds a key's and a value's gradient for each query head, and then adds those up."""
    return 2 * (shape.heads + shape.key_heads) * shape.head_size * dtype_bytes


def _convolution_bytes(shape: DeltaShape, dtype_bytes: int) -> float:
    return 3 * sum(shape.widths) * dtype_bytes


def _chunk_bytes(shape: DeltaShape) -> float:
    """Returns what the delta rule keeps of a token in plain torch. flash-linear-attention keeps less."""
    heads, key_size, value_size = shape.matrices
    return heads * (4 * key_size + 6 * value_size + 7 * CHUNK + key_size * value_size / CHUNK) * FP32_BYTES
