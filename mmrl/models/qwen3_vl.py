"""Qwen3-VL: frame times written as text, and tower features that also enter the first decoder layers (DeepStack)."""

from dataclasses import replace
from typing import Any

import torch
import transformers
from torch import Tensor

from mmrl.models.family import EncodedPrompt, EngineInputs
from mmrl.models.qwen2_vl import TURNS, Qwen2VL, tiny_processor, tiny_settings
from mmrl.models.tiny import HIDDEN_SIZE


class Qwen3VL(Qwen2VL):
    name = "qwen3-vl"
    model_type = "qwen3_vl"

    @classmethod
    def tiny(cls) -> tuple[Any, Any]:
        pixels = {"patch_size": 16, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
        size = {"shortest_edge": 65536, "longest_edge": 16777216}
        processor = tiny_processor(
            transformers.Qwen3VLProcessor,
            image_processor=transformers.Qwen2VLImageProcessor(size=size, **pixels),
            video_processor=transformers.Qwen3VLVideoProcessor(**pixels),
            chat_template=TURNS,
        )
        tower = {
            "hidden_size": 64,
            "intermediate_size": 128,
            "out_hidden_size": HIDDEN_SIZE,
            "num_position_embeddings": 64,
            "deepstack_visual_indexes": [0, 1],
        }
        settings = tiny_settings(processor, tower, head_dim=32, num_hidden_layers=3)
        settings["text_config"]["rope_parameters"]["mrope_interleaved"] = True  # vLLM needs to be told
        return transformers.Qwen3VLConfig(**settings), processor

    def run_processor(self, processor: Any, text: str, media: dict[str, Any]) -> dict[str, Tensor]:
        return super().run_processor(processor, _bare(text), media)

    def engine_inputs(self, prompt: EncodedPrompt) -> EngineInputs:
        return super().engine_inputs(replace(prompt, text=_bare(prompt.text)))

    def frames_in_video_limit(self) -> int:
        return self.limits.video.max_frames

    def video_positions(self, inputs: dict[str, Tensor]) -> list[Tensor]:
        return [pair - pair[:, :1] for video in super().video_positions(inputs) for pair in _by_time(video)]

    def tower_rows(self, output: Any) -> Tensor:
        return torch.cat([output.pooler_output, *output.deepstack_features], dim=1)

    def decoder_inputs(self, embeddings: Tensor, placeholders: Tensor, features: Tensor) -> dict[str, Any]:
        first, *deeper = features.split(embeddings.shape[-1], dim=1)
        inputs = super().decoder_inputs(embeddings, placeholders, first)
        return inputs | {"visual_pos_masks": placeholders, "deepstack_visual_embeds": deeper}


def _bare(text: str) -> str:
    """Each pair of frames gets its own delimiters, and vLLM and older processors would keep the template's too."""
    return text.replace("<|vision_start|><|video_pad|><|vision_end|>", "<|video_pad|>")


def _by_time(positions: Tensor) -> tuple[Tensor, ...]:
    return positions.chunk(int(positions[0, -1]) + 1, dim=1)
