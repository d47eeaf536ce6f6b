"""Qwen2.5-VL: boxes in pixels of the resized image, and video positions that follow the clock."""

from typing import Any

import transformers
from torch import Tensor

from mmrl.models.qwen2_vl import Qwen2VL, tiny_processor, tiny_settings
from mmrl.models.tiny import HIDDEN_SIZE


class Qwen25VL(Qwen2VL):
    name = "qwen2.5-vl"
    model_type = "qwen2_5_vl"
    speaks_pixels = True

    @classmethod
    def tiny(cls) -> tuple[Any, Any]:
        processor = tiny_processor(transformers.Qwen2_5_VLProcessor)
        tower = {
            "hidden_size": 64,
            "intermediate_size": 128,
            "out_hidden_size": HIDDEN_SIZE,
            "fullatt_block_indexes": [1],
            "tokens_per_second": 2,
        }
        return transformers.Qwen2_5_VLConfig(**tiny_settings(processor, tower), tie_word_embeddings=True), processor

    def video_positions(self, inputs: dict[str, Tensor]) -> list[Tensor]:
        steps = self.architecture.vision_config.tokens_per_second * inputs["second_per_grid_ts"]
        return [self.grid_positions(grid, step) for grid, step in zip(inputs["video_grid_thw"], steps, strict=True)]
