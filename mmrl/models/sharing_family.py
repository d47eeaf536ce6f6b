"""What a family must add so that a group can share its prompt."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from mmrl.core.segment import Media, Segment
from mmrl.models.family import Family
from mmrl.models.layers.llama import LlamaLayers
from mmrl.models.layers.stack import LayerShapes, LayerStack
from mmrl_kernels.selection import Kernels
from mmrl_kernels.transfer import upload


class SharingFamily(Family, ABC):
    """A family whose vision encoder and language model the engine drives itself, so that a group shares its prompt."""

    model_type: ClassVar[str]
    layer_stack: ClassVar[type[LayerStack]] = LlamaLayers

    @cached_property
    def layers(self) -> LayerStack:
        return self.layer_stack(self.architecture.get_text_config())

    @cached_property
    def shapes(self) -> LayerShapes:
        return self.layers.shapes

    @property
    def feature_ids(self) -> list[int]:
        """Returns the ids of the tokens whose embeddings the vision encoder's features replace."""
        return self.placeholder_ids

    def end_ids(self, model: Any) -> list[int]:
        return sorted({*super().end_ids(model), self.reply_end_id})

    def language_model(self, model: Any) -> nn.Module:
        decoder: nn.Module = model.model.language_model
        return decoder

    def install_encoder_shortcuts(self, model: Any, kernels: Kernels) -> None:
        """Gives single modules of the vision encoder the quicker forward functions that fit them."""

    @classmethod
    @abstractmethod
    def tiny(cls) -> tuple[Any, Any]:
        """Returns a small architecture and the family's real processor, made offline."""

    @classmethod
    def initialise_tiny(cls, model: Any) -> None:
        """Changes those of the tiny model's random weights that would keep a test from noticing a mistake."""

    @abstractmethod
    def features(self, model: Any, segments: Sequence[Segment]) -> list[Tensor]:
        """Runs the vision encoder on the segments' media together. Each segment gets a row for each placeholder.

        A row is as wide as the language model, or holds several such features side by side, as `MediaRows` describes.
        """

    @abstractmethod
    def encoder_flops(self, model: Any, media: Media) -> float:
        """Counts the matmul FLOPs of the vision encoder's forward pass."""

    def position_ids(self, positions: Tensor) -> Tensor:
        """Returns positions of `[axes, tokens]` in the shape that the language model takes."""
        return positions

    def in_text_order(self, rows: Tensor, segments: Sequence[Segment]) -> list[Tensor]:
        """Splits features that hold each segment's images and then its videos, and orders them as the text does."""
        orders = []
        for segment in segments:
            ids = torch.tensor(segment.ids)
            placeholders = self.architecture.image_token_id, self.architecture.video_token_id
            places = torch.cat([(ids == placeholder).nonzero().squeeze(1) for placeholder in placeholders])
            orders.append(upload(places.argsort(), rows.device))
        by_segment = rows.split([len(order) for order in orders])
        return [features.index_select(0, order) for features, order in zip(by_segment, orders, strict=True)]
