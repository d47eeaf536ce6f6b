"""Qwen2-VL, and what its successors inherit: native resolution, M-RoPE and the chat format."""

from dataclasses import replace
from itertools import groupby
from typing import Any, ClassVar

import torch
import transformers
from qwen_vl_utils.vision_process import MAX_RATIO, smart_resize
from torch import Tensor, nn

from mmrl.errors import UserError
from mmrl.models.family import EncodedPrompt, EngineInputs, SharingFamily, Size
from mmrl.models.tiny import HIDDEN_SIZE, INITIALIZER_RANGE, tiny_text_config, tiny_tokenizer

_MARKUP = tuple(f"<|{name}_{end}|>" for name in ("object_ref", "box", "quad") for end in ("start", "end"))
_VISION = "<|vision_start|>", "<|vision_end|>", "<|vision_pad|>", "<|image_pad|>", "<|video_pad|>"
CONTROL_TOKENS = "<|endoftext|>", "<|im_start|>", "<|im_end|>", *_MARKUP, *_VISION
DEFAULT_SYSTEM_TURN = (
    "{% if messages[0].role != 'system' %}<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n{% endif %}"
)
TURNS = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n"
    "{% for part in ([{'type': 'text', 'text': turn.content}] if turn.content is string else turn.content) %}"
    "{{ part.text if part.type == 'text' else '<|vision_start|><|' ~ part.type ~ '_pad|><|vision_end|>' }}"
    "{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


class Qwen2VL(SharingFamily):
    name: ClassVar[str] = "qwen2-vl"
    model_type: ClassVar[str] = "qwen2_vl"
    markup_tokens = _MARKUP

    @classmethod
    def tiny(cls) -> tuple[Any, Any]:
        processor = tiny_processor(transformers.Qwen2VLProcessor)
        tower = {"embed_dim": 64, "hidden_size": HIDDEN_SIZE, "mlp_ratio": 2}
        return transformers.Qwen2VLConfig(**tiny_settings(processor, tower)), processor

    def language_model(self, model: Any) -> nn.Module:
        decoder: nn.Module = model.model.language_model
        return decoder

    def fit(self, size: Size, max_pixels: int) -> Size:
        if max(size) > MAX_RATIO * min(size):
            raise UserError(
                f"{size[0]} x {size[1]} is more than {MAX_RATIO} times as long as it is wide; pad or crop it"
            )
        pixels = self.processor.image_processor
        token_side = pixels.patch_size * pixels.merge_size
        least = min(pixels.size["shortest_edge"], max_pixels)
        height, width = smart_resize(size[1], size[0], token_side, min_pixels=least, max_pixels=max_pixels)
        if not 0 < width * height <= max_pixels:  # its rounding can empty a side, or overshoot a small limit
            short = max(token_side, min(width, height))
            short = min(short, int(max_pixels**0.5) // token_side * token_side)
            long = min(max(width, height), max_pixels // short // token_side * token_side)
            return (long, short) if size[0] >= size[1] else (short, long)
        return width, height

    def run_processor(self, processor: Any, text: str, media: dict[str, Any]) -> dict[str, Tensor]:
        if media:
            media = media | {"do_resize": False}  # `fit` alone decides the size, so that rewards know it
        if "videos" in media and hasattr(processor.video_processor, "cap_pixels_per_frame"):
            media["cap_pixels_per_frame"] = False
        return super().run_processor(processor, text, media)

    def engine_inputs(self, prompt: EncodedPrompt) -> EngineInputs:
        return replace(super().engine_inputs(prompt), processor_options={"do_resize": False})

    def limited_processor(self) -> Any:
        processor, video = super().limited_processor(), self.limits.video
        limits = {"image": self.limits.max_pixels, "video": video.max_pixels * self.frames_in_video_limit()}
        for kind, most in limits.items():
            part = getattr(processor, f"{kind}_processor")
            part.size = type(part.size)(shortest_edge=min(part.size["shortest_edge"], most), longest_edge=most)
            for name, edge in [("min_pixels", "shortest_edge"), ("max_pixels", "longest_edge")]:
                if name in vars(part):  # older checkpoints have these, and they would win
                    setattr(part, name, part.size[edge])
        processor.video_processor.fps, processor.video_processor.max_frames = video.fps, video.max_frames
        return processor

    def frames_in_video_limit(self) -> int:
        """The video processor's pixel limit is for one frame."""
        return 1

    def positions(self, inputs: dict[str, Tensor]) -> Tensor:
        """Text after media resumes at the largest position so far plus one, as in vLLM and transformers 5.27.

        Older transformers ignores a video's extent in time here, so its own function will not do.
        """
        image, video = self.architecture.image_token_id, self.architecture.video_token_id
        grids = {
            image: iter([self.grid_positions(grid, 1) for grid in inputs.get("image_grid_thw", [])]),
            video: iter(self.video_positions(inputs) if "video_grid_thw" in inputs else []),
        }
        spans, start = [], 0
        for kind, run in groupby(inputs["input_ids"][0].tolist(), lambda token: token if token in grids else None):
            span = torch.arange(len(list(run))).expand(3, -1) if kind is None else next(grids[kind])
            spans.append(span + start)
            start += int(span.max()) + 1
        return torch.cat(spans, dim=1)

    def video_positions(self, inputs: dict[str, Tensor]) -> list[Tensor]:
        """For each run of video placeholders."""
        return [self.grid_positions(grid, 1) for grid in inputs["video_grid_thw"]]

    def grid_positions(self, grid: Tensor, time_step: Tensor | int) -> Tensor:
        merge = self.architecture.vision_config.spatial_merge_size
        steps, rows, columns = grid.tolist()
        axes = (torch.arange(steps) * time_step).long(), torch.arange(rows // merge), torch.arange(columns // merge)
        return torch.stack(torch.meshgrid(*axes, indexing="ij")).flatten(1)

    def position_ids(self, positions: Tensor) -> Tensor:
        return positions.expand(3, -1)[:, None]

    def features(self, model: Any, prompt: EncodedPrompt) -> Tensor:
        kinds = [
            ("pixel_values", "image_grid_thw", self.architecture.image_token_id),
            ("pixel_values_videos", "video_grid_thw", self.architecture.video_token_id),
        ]
        kinds = [kind for kind in kinds if kind[0] in prompt.inputs]
        pixels = torch.cat([prompt.inputs[name].to(model.device, model.dtype) for name, _, _ in kinds])
        grids = torch.cat([prompt.inputs[name] for _, name, _ in kinds]).to(model.device)
        places = torch.cat([(prompt.ids == token).nonzero().squeeze(1) for _, _, token in kinds])
        return self.tower_rows(model.model.visual(pixels, grid_thw=grids))[places.argsort().to(model.device)]

    def tower_rows(self, output: Any) -> Tensor:
        rows: Tensor = output.pooler_output
        return rows


def tiny_processor(processor_class: Any, **parts: Any) -> Any:
    """With Qwen2-VL's and Qwen2.5-VL's published settings, unless `parts` has others."""
    tokenizer = tiny_tokenizer(transformers.Qwen2Tokenizer, CONTROL_TOKENS, eos_token="<|im_end|>")
    size = {"shortest_edge": 3136, "longest_edge": 12845056}
    defaults = {
        "image_processor": transformers.Qwen2VLImageProcessor(size=size),
        "video_processor": transformers.Qwen2VLVideoProcessor(size=size),
        "chat_template": DEFAULT_SYSTEM_TURN + TURNS,
    }
    return processor_class(**{"tokenizer": tokenizer} | defaults | parts)


def tiny_settings(processor: Any, tower: dict[str, Any], **text: Any) -> dict[str, Any]:
    token = processor.tokenizer.convert_tokens_to_ids
    rope = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [6, 5, 5]}
    return {
        "text_config": tiny_text_config(processor.tokenizer) | {"rope_parameters": rope} | text,
        "vision_config": {"depth": 2, "num_heads": 2, "initializer_range": INITIALIZER_RANGE} | tower,
        "image_token_id": token("<|image_pad|>"),
        "video_token_id": token("<|video_pad|>"),
        "vision_start_token_id": token("<|vision_start|>"),
        "vision_end_token_id": token("<|vision_end|>"),
    }
