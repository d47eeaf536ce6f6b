"""What the engine needs to know about a kind of model. The base class serves any transformers image-text model."""

import copy
import hashlib
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from transformers.video_utils import VideoMetadata

from mmrl.config.model import ModelConfig
from mmrl.core.errors import UserError
from mmrl.core.frame import Frame
from mmrl.core.pixels import AS_BYTES, Normalisation
from mmrl.core.sample import IMAGE_MARKER, VIDEO_MARKER, Message
from mmrl.core.video import Clip, ResizedMedia

Size = tuple[int, int]  # width, height
MARKERS = re.compile(f"({IMAGE_MARKER}|{VIDEO_MARKER})")
_CONTENT_TYPES = {IMAGE_MARKER: "image", VIDEO_MARKER: "video"}


@dataclass(eq=False)
class EncodedPrompt:
    ids: Tensor  # [tokens]
    positions: Tensor  # [axes, tokens]: three axes with M-RoPE, else one
    inputs: dict[str, Tensor]  # the processor's, as a batch of one; `inputs_for` makes them the stock model's
    text: str  # before placeholders are expanded
    media_key: bytes  # equal for prompts that show the same pixels; empty without media
    pictures: list[Image.Image]  # every image and frame, at the size that the processor was given
    videos: list[dict[str, Any]]  # each one's metadata
    normalisations: Mapping[str, Normalisation]  # of the inputs that hold pixels as bytes
    features: Tensor | None = None  # a frozen tower's, once known

    def __getstate__(self) -> dict[str, Any]:
        """Only what another rank needs to train on it."""
        if self.features is None:
            return vars(self) | {"pictures": []}
        return vars(self) | {"pictures": [], "inputs": {}, "features": self.features.cpu()}

    def __len__(self) -> int:
        return len(self.ids)

    @cached_property
    def next_position(self) -> int:
        """Where each completion starts. With M-RoPE this is not the prompt's length."""
        return int(self.positions.max()) + 1

    def inputs_for(self, device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
        return {name: self.input_for(name, device, dtype) for name in self.inputs}

    def input_for(self, name: str, device: torch.device, dtype: torch.dtype) -> Tensor:
        if name in self.normalisations:
            return self.normalisations[name].apply(self.inputs[name], device, dtype)
        return self.inputs[name].to(device, dtype if "pixel_values" in name else None)

    @property
    def pixel_count(self) -> int:
        """Counts the values that the vision encoder reads."""
        return sum(value.numel() for name, value in self.inputs.items() if "pixel_values" in name)

    @property
    def think_opened(self) -> bool:
        return opens_thinking(self.text)


def opens_thinking(chat_text: str) -> bool:
    """Tells whether the chat template has begun the reply's think block."""
    return chat_text.rstrip().endswith("<think>")


@dataclass(frozen=True)
class EngineInputs:
    """A prompt for vLLM, which expands the placeholders and runs the processor itself."""

    ids: list[int]  # with one placeholder for each image and video
    images: list[Any]  # uint8 [height, width, 3], already resized
    videos: list[Any]  # uint8 [frames, height, width, 3]
    video_metadata: list[dict[str, Any]]
    processor_options: dict[str, Any]


class Family:
    name: ClassVar[str] = "generic"
    speaks_pixels: ClassVar[bool] = False  # of the resized image; otherwise coordinates run from 0 to 1000
    markup_tokens: ClassVar[tuple[str, ...]] = ()  # control tokens that a user's text may hold

    def __init__(self, architecture: Any, processor: Any, limits: ModelConfig) -> None:
        self.architecture, self.processor, self.limits = architecture, processor, limits
        self.tokenizer = processor.tokenizer
        self.base_name = limits.name  # or that of the model which it adapts
        control = {token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special}
        control -= {*self.markup_tokens, *_CONTENT_TYPES, "<think>", "</think>"}
        self._control_token = re.compile("|".join(map(re.escape, sorted(control))) or "(?!)")

    @cached_property
    def placeholder_ids(self) -> list[int]:
        names = [f"{kind}_token_{suffix}" for kind in ("image", "video", "audio") for suffix in ("id", "index")]
        ids = {getattr(owner, name, None) for owner in (self.architecture, self.processor) for name in names}
        return sorted(each for each in ids if isinstance(each, int))

    def language_model(self, model: Any) -> nn.Module:
        decoder: nn.Module = model.get_decoder()
        return decoder

    def fit(self, size: Size, max_pixels: int) -> Size:
        """The size that the processor is given."""
        shrink = min(1.0, math.sqrt(max_pixels / (size[0] * size[1])))
        return max(1, int(size[0] * shrink)), max(1, int(size[1] * shrink))

    def frames(self, images: Sequence[Image.Image], clips: Sequence[Clip]) -> list[Frame]:
        def frame(size: Size, max_pixels: int) -> Frame:
            return Frame.of(size, self.fit(size, max_pixels) if self.speaks_pixels else None)

        frames = [frame(image.size, self.limits.max_pixels) for image in images]
        for clip in clips:
            still = frame(clip.frames[0].size, self.limits.video.max_pixels)
            frames.append(replace(still, times=clip.times, duration=clip.duration))
        return frames

    @cached_property
    def normalisations(self) -> dict[str, Normalisation]:
        """Names the inputs that the processor leaves as bytes, with what is then still to be done to them."""
        return {}

    def resize(self, images: Sequence[Image.Image], clips: Sequence[Clip]) -> ResizedMedia:
        if clips and getattr(self.processor, "video_processor", None) is None:
            raise UserError(f"{self.limits.name} cannot read video; give the row its frames as `images`")
        resized_clips = [
            replace(clip, frames=[self._resized(frame, self.limits.video.max_pixels) for frame in clip.frames])
            for clip in clips
        ]
        return ResizedMedia([self._resized(image, self.limits.max_pixels) for image in images], resized_clips)

    def encode(
        self, messages: Sequence[Message], images: Sequence[Image.Image], clips: Sequence[Clip]
    ) -> EncodedPrompt:
        return self.encode_resized(messages, self.resize(images, clips))

    def encode_resized(self, messages: Sequence[Message], media: ResizedMedia) -> EncodedPrompt:
        escaped = [Message(message.role, _defused(self._control_token, message.content)) for message in messages]
        text, inputs, shown = self.process(escaped, media)
        digest = hashlib.sha256(repr((len(media.images), [len(clip.frames) for clip in media.clips])).encode())
        digest.update("".join(MARKERS.findall("".join(message.content for message in messages))).encode())
        for picture in shown:
            digest.update(repr(picture.size).encode() + picture.tobytes())
        return EncodedPrompt(
            ids=inputs["input_ids"][0],
            positions=self.positions(inputs),
            inputs=inputs,
            text=text,
            media_key=digest.digest() if shown else b"",
            pictures=shown,
            videos=[self.video_metadata(clip) for clip in media.clips],
            normalisations=self.normalisations,
        )

    def encode_reply(self, text: str) -> list[int]:
        """As the chat template would write it after a prompt, with the token that ends the turn."""
        lead, end = self._reply_frame
        plain = _defused(MARKERS, _defused(self._control_token, text))
        return [*self.tokenizer.encode(lead + plain.removeprefix(lead), add_special_tokens=False), end]

    @cached_property
    def _reply_frame(self) -> tuple[str, int]:
        """SmolVLM, for one, puts a space before a reply and leaves it out of the prompt."""
        question, reply = Message("user", "?"), Message("assistant", "REPLY")
        before, _, after = self.chat_text([question, reply], asks=False).partition(reply.content)
        lead = before.removeprefix(self.chat_text([question]))
        ends = [
            each
            for each in self.tokenizer.encode(after, add_special_tokens=False)
            if each in self.tokenizer.added_tokens_decoder
        ]
        return lead if lead.isspace() else "", ends[0] if ends else self.tokenizer.eos_token_id

    def process(
        self, messages: Sequence[Message], media: ResizedMedia
    ) -> tuple[str, dict[str, Tensor], list[Image.Image]]:
        """Returns the chat text, the processor's output, and every picture in the order that the processor got it."""
        options: dict[str, Any] = {"images": media.images} if media.images else {}
        if media.clips:
            options["videos"] = [clip.frames for clip in media.clips]
            options["video_metadata"] = [VideoMetadata(**self.video_metadata(clip)) for clip in media.clips]
            options["do_sample_frames"] = False
        text = self.chat_text(messages)
        return text, self.run_processor(self.processor, text, options), media.pictures

    def video_metadata(self, clip: Clip) -> dict[str, Any]:
        # Counting in milliseconds carries the true times through, also where frames are unevenly spaced.
        return {
            "total_num_frames": max(1, round(clip.duration * 1000)),
            "fps": 1000.0,
            "duration": clip.duration,
            "frames_indices": [round(time * 1000) for time in clip.times],
        }

    def chat_text(self, messages: Sequence[Message], asks: bool = True) -> str:
        def content(text: str) -> list[dict[str, str]]:
            pieces = [piece for piece in MARKERS.split(text) if piece] or [""]
            return [{"type": _CONTENT_TYPES[p]} if p in _CONTENT_TYPES else {"type": "text", "text": p} for p in pieces]

        conversation = [{"role": message.role, "content": content(message.content)} for message in messages]
        return str(self.processor.apply_chat_template(conversation, add_generation_prompt=asks, tokenize=False))

    def run_processor(self, processor: Any, text: str, media: dict[str, Any]) -> dict[str, Tensor]:
        if media and self.normalisations:
            media = media | AS_BYTES
        inputs = processor(text=[text], add_special_tokens=self._lacks_start(text), return_tensors="pt", **media)
        return {name: value for name, value in inputs.items() if isinstance(value, Tensor)}

    def positions(self, inputs: dict[str, Tensor]) -> Tensor:
        return torch.arange(inputs["input_ids"].shape[1])[None]

    def engine_inputs(self, prompt: EncodedPrompt) -> EngineInputs:
        pixels, videos = list(map(np.asarray, prompt.pictures)), list[Any]()
        for metadata in reversed(prompt.videos):
            videos.insert(0, np.stack(pixels[-len(metadata["frames_indices"]) :]))
            del pixels[-len(videos[0]) :]
        ids = self.tokenizer.encode(prompt.text, add_special_tokens=self._lacks_start(prompt.text))
        return EngineInputs(ids, pixels, videos, [each | {"do_sample_frames": False} for each in prompt.videos], {})

    def check_for_vllm(self) -> None:
        """Raises UserError if vLLM cannot show the model what this config does."""

    def most_video_tokens(self) -> int:
        """Bounds the tokens of one video, or returns 0 if vLLM is given no video as such."""
        return 0

    def limited_processor(self) -> Any:
        """A copy whose own defaults keep to the config's pixel limits, for use outside mmrl."""
        return copy.deepcopy(self.processor)

    def outline(self) -> dict[str, Any]:
        """Enough to tell that two processes mean different models."""
        text = self.architecture.get_text_config()
        sizes = "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
        return {"model_type": self.architecture.model_type} | {name: getattr(text, name, None) for name in sizes}

    def _resized(self, image: Image.Image, max_pixels: int) -> Image.Image:
        return image.resize(self.fit(image.size, max_pixels), Image.Resampling.BICUBIC)

    def _lacks_start(self, text: str) -> bool:
        return not (self.tokenizer.bos_token and text.startswith(self.tokenizer.bos_token))


class SharingFamily(Family, ABC):
    """A family whose tower and language model the engine drives itself, so that a group shares its prompt."""

    model_type: ClassVar[str]

    @classmethod
    @abstractmethod
    def tiny(cls) -> tuple[Any, Any]:
        """A small architecture and the family's real processor, made offline."""

    @abstractmethod
    def features(self, model: Any, prompts: Sequence[EncodedPrompt]) -> list[Tensor]:
        """Runs the vision encoder on the prompts' media together. Each prompt gets a row for each placeholder.

        A row is as wide as the language model, or holds several such features side by side, as `MediaRows` describes.
        """

    @abstractmethod
    def encoder_flops(self, model: Any, prompt: EncodedPrompt) -> float:
        """Counts the matmul FLOPs of the vision encoder's forward pass."""

    def position_ids(self, positions: Tensor) -> Tensor:
        """`[axes, tokens]` in the shape that the language model takes."""
        return positions


def _defused(tokens: re.Pattern[str], text: str) -> str:
    """A zero-width space keeps a user's "<|im_end|>" from becoming that token."""
    return tokens.sub(lambda found: "\u200b".join(found[0]), text)
