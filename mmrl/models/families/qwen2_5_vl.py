"""Qwen2.5-VL: boxes in pixels of the resized image, and video positions that follow the clock."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor

from mmrl.models.families.qwen2_vl import Qwen2VL, tiny_processor, tiny_settings
from mmrl.models.families.qwen_layout import Grid, frame_lengths, window_arguments, window_lengths
from mmrl.models.families.tiny import HIDDEN_SIZE
from mmrl.models.family import timed_frames
from mmrl.models.shortcuts import pad_odd_mlps, use_rms_norm, use_swiglu
from mmrl_kernels.selection import Kernels


class Qwen25VL(Qwen2VL):
    name = "qwen2.5-vl"
    model_type = "qwen2_5_vl"
    speaks_pixels = True

    @classmethod
    def tiny(cls) -> tuple[Any, Any]:
        processor = tiny_processor(transformers.Qwen2_5_VLProcessor)
        encoder = {
            "hidden_size": 64,
            "intermediate_size": 128,
            "out_hidden_size": HIDDEN_SIZE,
            "fullatt_block_indexes": [1],
            "tokens_per_second": 2,
        }
        return transformers.Qwen2_5_VLConfig(**tiny_settings(processor, encoder), tie_word_embeddings=True), processor

    def install_encoder_shortcuts(self, model: Any, kernels: Kernels) -> None:
        super().install_encoder_shortcuts(model, kernels)
        encoder = model.model.visual
        norms = [encoder.merger.ln_q]
        for block in encoder.blocks:
            norms += [block.norm1, block.norm2]
            if encoder.config.hidden_act == "silu":
                use_swiglu(block.mlp, kernels.elementwise)
        for norm in norms:
            use_rms_norm(norm, kernels.elementwise, norm.variance_epsilon)
        if torch.cuda.is_available():
            pad_odd_mlps(encoder)

    def encoder_arguments(self, encoder: Any, grids: Sequence[Grid], device: torch.device) -> dict[str, Any]:
        return super().encoder_arguments(encoder, grids, device) | window_arguments(encoder.config, grids, device)

    def encoder_pairs(self, grids: Sequence[Grid]) -> int:
        vision = self.architecture.vision_config
        full_layers = len(vision.fullatt_block_indexes)
        windowed_layers: int = vision.depth - full_layers
        in_frames = sum(length**2 for length in frame_lengths(grids))
        in_windows = sum(length**2 for length in window_lengths(vision, grids))
        return full_layers * in_frames + windowed_layers * in_windows

    @property
    def timing(self) -> partial[dict[str, Any]]:
        return partial(timed_in_bfloat16, frames_per_step=self.architecture.vision_config.temporal_patch_size)

    def video_positions(self, inputs: dict[str, Tensor]) -> list[Tensor]:
        steps = self.architecture.vision_config.tokens_per_second * inputs["second_per_grid_ts"]
        return [self.grid_positions(grid, step) for grid, step in zip(inputs["video_grid_thw"], steps, strict=True)]


def timed_in_bfloat16(times: list[float], duration: float, frames_per_step: int) -> dict[str, object]:
    """Changes the frame rate by under 0.4%, so that the seconds of a time step are exact in bfloat16.

    vLLM rounds those seconds to the model's dtype, and would otherwise give some frames other positions.
    """
    seconds = max(1, round(duration * 1000)) / 1000 / (len(times) / frames_per_step)
    change = seconds / torch.tensor(seconds, dtype=torch.bfloat16).item()
    return timed_frames(times, duration) | {"fps": 1000.0 * change}
