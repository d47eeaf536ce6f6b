"""Gemma 4 12B, which has no vision encoder: each patch of 48 x 48 pixels is projected straight into a token."""

import re
from typing import Any

import torch
import transformers
from torch import Tensor

from mmrl.core.segment import Media
from mmrl.models.families.gemma4 import Gemma4, patch_counts, tiny_processor, tiny_settings
from mmrl.models.flops import flops_per_row
from mmrl_kernels.transfer import upload

_PATCH_EMBEDDER = re.compile(r"embed_vision\.(?=patch_|pos_)")


class Gemma4Unified(Gemma4):
    name = "gemma4-unified"
    model_type = "gemma4_unified"
    budget_key = "num_soft_tokens"

    @classmethod
    def tiny(cls) -> tuple[Any, Any]:
        processor = tiny_processor(
            transformers.Gemma4UnifiedProcessor,
            feature_extractor=transformers.Gemma4UnifiedAudioFeatureExtractor(),
            image_processor=transformers.Gemma4UnifiedImageProcessor(),
            video_processor=transformers.Gemma4UnifiedVideoProcessor(),
        )
        embedder = {"mm_embed_dim": 64, "output_proj_dims": 64}
        return transformers.Gemma4UnifiedConfig(**tiny_settings(processor, embedder)), processor

    def as_published(self, name: str, weight: Tensor) -> tuple[str, Tensor]:
        """The files keep the patches' embedder apart from the projection that follows it."""
        name = _PATCH_EMBEDDER.sub("vision_embedder.", name)
        return name.replace("embed_vision.multimodal_embedder.", "embed_vision."), weight

    @property
    def patch_side(self) -> int:
        return int(self.architecture.vision_config.model_patch_size)

    def encode_patches(self, model: Any, patches: list[Tensor], positions: list[Tensor]) -> Tensor:
        """No patch sees another, so all pictures go in one row."""
        places = upload(torch.cat(positions), model.device)
        embedded = model.model.embed_vision(torch.cat(patches)[None], places[None], return_dict=True)
        rows: Tensor = embedded.pooler_output[0]
        return rows

    def encoder_flops(self, model: Any, media: Media) -> float:
        return float(sum(patch_counts(media)) * flops_per_row(model.model.embed_vision))
