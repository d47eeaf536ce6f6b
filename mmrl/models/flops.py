"""Counts the matmul FLOPs that a model needs. A causal mask counts as half, and LoRA's adapters as nothing."""

import math
from collections.abc import Sequence
from typing import Any

from torch import nn

from mmrl.models.decoder import attention_shape


def flops_per_row(module: nn.Module) -> int:
    """Counts one row's forward pass through all of a module's linear layers and patch embeddings."""
    total = 0
    # By the layers' own sizes, since ZeRO-3 leaves their weights empty.
    for name, layer in module.named_modules():
        if isinstance(layer, nn.Linear) and "lora_" not in name:
            total += 2 * layer.in_features * layer.out_features
        elif isinstance(layer, nn.Conv2d | nn.Conv3d):
            total += 2 * layer.in_channels * layer.out_channels * math.prod(layer.kernel_size)
    return total


class DecoderFlops:
    """Counts the language model's forward pass, in its linear layers and in its attention."""

    def __init__(self, decoder: Any, head: nn.Module, text_config: Any, shares_prompts: bool) -> None:
        shape = attention_shape(text_config)
        self.per_token = flops_per_row(decoder)
        self.per_prediction = flops_per_row(head)
        self._per_pair: int = 4 * text_config.num_hidden_layers * shape.heads * shape.head_size  # of a query and a key
        # A prompt's tokens, but for the last, leave the last layer after its attention.
        self._skipped = 0
        if shares_prompts:
            self._skipped = flops_per_row(decoder.layers[-1].mlp) + flops_per_row(decoder.layers[-1].self_attn.o_proj)

    def linear(self, prompt: int, completions: Sequence[int]) -> float:
        """Takes the length of a prompt and those of its completions, whose last tokens the model never reads."""
        tokens = prompt + sum(completions) - len(completions)
        return tokens * self.per_token - (prompt - 1) * self._skipped + sum(completions) * self.per_prediction

    def attention(self, prompt: int, completions: Sequence[int]) -> float:
        pairs = prompt**2 / 2 + sum((length - 1) * (prompt + length / 2) for length in completions)
        return pairs * self._per_pair
