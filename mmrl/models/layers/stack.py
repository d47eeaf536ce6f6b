"""What a kind of language model must provide, and what it is given, so that a group can share its prompt."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from mmrl_kernels.elementwise import Elementwise
from mmrl_kernels.paged_cache import AttentionShape
from mmrl_kernels.recurrence import DeltaInputs, DeltaShape
from mmrl_kernels.varlen import WIDEST_FLASH_HEAD

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class LayerShapes:
    """Describes how each layer, by its number, mixes tokens."""

    attention: Mapping[int, AttentionShape]
    recurrence: Mapping[int, DeltaShape] = field(default_factory=dict)
    key_sources: Mapping[int, int] = field(default_factory=dict)  # for a layer that reads an earlier one's keys

    @classmethod
    def uniform(cls, text_config: Any) -> "LayerShapes":
        """Returns the shapes of a model in which every layer attends to all earlier tokens."""
        return cls({number: attention_shape(text_config, number) for number in range(text_config.num_hidden_layers)})

    @property
    def cached(self) -> dict[int, AttentionShape]:
        """Returns the layers whose keys and values a sampler must keep."""
        return {layer: shape for layer, shape in self.attention.items() if layer not in self.key_sources}

    @property
    def has_unlike_layers(self) -> bool:
        """Tells whether some layer has a sliding window, or other or wider heads than the fast kernels take."""
        first, *others = self.attention.values()
        return bool(first.window) or first.head_size > WIDEST_FLASH_HEAD or any(other != first for other in others)

    @property
    def cached_values_per_token(self) -> int:
        return sum(2 * shape.key_heads * shape.head_size for shape in self.cached.values())


def attention_shape(text_config: Any, layer: int) -> AttentionShape:
    if getattr(text_config, "is_heterogeneous", False):
        text_config = text_config.per_layer_config[layer]
    heads = text_config.num_attention_heads
    key_heads = getattr(text_config, "num_key_value_heads", None) or heads
    head_size = getattr(text_config, "head_dim", None) or text_config.hidden_size // heads
    return AttentionShape(heads, key_heads, head_size)


class Mixer(Protocol):
    """Does all the work in which a token depends on others. Training, prefill and decoding each have their own."""

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, ahead: Tensor | None = None
    ) -> Tensor:
        """Takes and returns `[tokens, heads, head size]`. Token i also sees the `ahead[i]` tokens after it."""

    def convolve(self, layer: int, rows: Tensor, weight: Tensor) -> Tensor:
        """Applies a gated-delta layer's causal convolution, and SiLU."""

    def delta_rule(self, layer: int, inputs: DeltaInputs) -> Tensor: ...


@dataclass(frozen=True)
class MediaRows:
    """The vision encoder's features, and the tokens that they belong to."""

    tokens: Tensor
    # The first replaces those tokens' embeddings. Each further one is added after one more layer (Qwen3's DeepStack).
    features: Sequence[Tensor]


@dataclass(frozen=True)
class PackedTokens:
    """The input of one pass through the language model."""

    ids: Tensor
    position_ids: Tensor
    mixer: Mixer
    media: MediaRows | None = None
    read: Tensor | None = None  # the only tokens that the last layer finishes; None stands for all


class LayerStack(ABC):
    """Runs a language model's own modules, and holds no weights.

    It must call every module that has weights, and read no weight outside that call, since LoRA and ZeRO-3 act there.
    """

    shapes: LayerShapes
    logit_cap: float | None = None

    def __init__(self, text_config: Any) -> None:
        self.text_config = text_config

    @classmethod
    @abstractmethod
    def can_run(cls, text_config: Any) -> bool:
        """Tells whether the config keeps to the features that this class has."""

    @abstractmethod
    def install_shortcuts(self, decoder: Any, elementwise: Elementwise) -> None:
        """Gives single modules the quicker forward functions that fit them. `run` may rely on those."""

    @abstractmethod
    def run(self, decoder: Any, tokens: PackedTokens, elementwise: Elementwise) -> Tensor:
        """Returns the final hidden states."""


def run_layer(function: Callable[..., _Result], layer: Any, *arguments: Any) -> _Result:
    """Calls `function(layer, *arguments)`. With gradient checkpointing, the backward pass calls it again."""
    if layer.gradient_checkpointing and torch.is_grad_enabled():
        result: _Result = checkpoint(function, layer, *arguments, use_reentrant=False, preserve_rng_state=False)
        return result
    return function(layer, *arguments)


def only(read: Tensor | None, rows: Tensor) -> Tensor:
    """Returns the rows at `read`, or all of them if that is None."""
    return rows if read is None else rows.index_select(0, read)
