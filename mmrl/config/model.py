"""The `model` section."""

from pathlib import Path
from typing import Any, Literal

from pydantic import (
    Field,
    PositiveFloat,
    PositiveInt,
    field_validator,
)

from mmrl.config.validation import ConfigSection, anchored

_SMALLEST_IMAGE = 64 * 64  # one token in every family


class LoraConfig(ConfigSection):
    rank: PositiveInt = 16
    alpha: PositiveFloat | None = None
    """By default twice the rank."""
    targets: list[str] | None = Field(default=None, min_length=1)
    """Ends of linear layers' names. By default all but the output layer."""

    _advice = {"r": "did you mean 'rank'?", "target_modules": "did you mean 'targets'?"}


class VideoConfig(ConfigSection):
    fps: PositiveFloat | None = 2.0
    """Frames for each second. With `null`, always `max_frames`."""
    max_frames: int = Field(default=16, ge=2)
    max_pixels: int = Field(default=100352, ge=_SMALLEST_IMAGE)
    """For each frame."""


class ModelConfig(ConfigSection):
    name: str = Field(min_length=1)
    """A hub name or folder of a model or a LoRA adapter, or `tiny:FAMILY`."""
    lora: LoraConfig | None = None
    """Without it, all weights train."""
    train_vision: bool = False
    """Also train the tower and its connector."""
    max_pixels: int = Field(default=1003520, ge=_SMALLEST_IMAGE)
    """For each image."""
    video: VideoConfig = Field(default_factory=VideoConfig)
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """`auto` is bfloat16 on a GPU that has it, else float32."""

    @field_validator("name", mode="before")
    @classmethod
    def _find_folder(cls, name: Any) -> Any:
        if isinstance(name, Path) or (isinstance(name, str) and name and anchored(name).is_dir()):
            return str(anchored(name))
        return name
