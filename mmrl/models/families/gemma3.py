"""Gemma 3: every image is stretched to one square tile, whose tokens all see each other. It takes no video."""

import re
from typing import Any

import transformers
from torch import Tensor

from mmrl.models.families.tiles import FixedTiles
from mmrl.models.families.tiny import TINY_TILE_ENCODER, tiny_template, tiny_text_config, tiny_tokenizer
from mmrl.models.layers.gemma import Gemma3Layers

_ROLES = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
TINY_WINDOW = 16  # shorter than the tests' prompts


class Gemma3(FixedTiles):
    name = "gemma3"
    model_type = "gemma3"
    layer_stack = Gemma3Layers

    @classmethod
    def tiny(cls) -> tuple[Any, Any]:
        tokenizer = tiny_gemma_tokenizer("<start_of_turn>", "<end_of_turn>", _ROLES)
        tokenizer.add_tokens(["\n" * count for count in range(1, 5)])  # vLLM looks these up
        processor = transformers.Gemma3Processor(
            image_processor=transformers.Gemma3ImageProcessor(size={"height": 56, "width": 56}),
            tokenizer=tokenizer,
            chat_template="<bos>" + tiny_template("<start_of_turn>", "<end_of_turn>", image="<start_of_image>"),
            image_seq_length=4,
        )
        layers = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": TINY_WINDOW}
        architecture = transformers.Gemma3Config(
            text_config=tiny_text_config(tokenizer) | layers | {"head_dim": 32, "query_pre_attn_scalar": 24},
            vision_config=TINY_TILE_ENCODER | {"image_size": 56, "patch_size": 14, "vision_use_head": False},
            mm_tokens_per_image=processor.image_seq_length,
            **{f"{role}_index": tokenizer.convert_tokens_to_ids(token) for role, token in _ROLES.items()},
        )
        return architecture, processor

    @classmethod
    def initialise_tiny(cls, model: Any) -> None:
        """transformers starts the connector at zero, which would hide every image."""
        model.model.multi_modal_projector.mm_input_projection_weight.normal_(std=0.1)

    def as_published(self, name: str, weight: Tensor) -> tuple[str, Tensor]:
        """The files have one more level in the encoder's names."""
        return re.sub(r"\bvision_tower\.(?!vision_model\.)", "vision_tower.vision_model.", name), weight

    @property
    def feature_ids(self) -> list[int]:
        """The processor's own placeholder is the token that opens an image, which keeps its embedding."""
        return [self.architecture.image_token_id]

    @property
    def patches_per_tile(self) -> int:
        vision = self.architecture.vision_config
        return int(vision.image_size // vision.patch_size) ** 2


def tiny_gemma_tokenizer(turn_start: str, turn_end: str, roles: dict[str, str], *others: str) -> Any:
    control_tokens = ["<pad>", "<bos>", turn_start, turn_end, *roles.values(), *others]
    usual: dict[str, Any] = {"pad_token": "<pad>", "unk_token": "<pad>", "bos_token": "<bos>", "eos_token": turn_end}
    return tiny_tokenizer(transformers.GPT2Tokenizer, control_tokens, extra_special_tokens=roles, **usual)
