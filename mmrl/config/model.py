"""The `model` section."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt, model_validator

from mmrl.config.validation import ConfigSection, anchored

_SMALLEST_IMAGE = 64 * 64  # This is at least one token in every family.


class LoraConfig(ConfigSection):
    """Describes the LoRA adapter that is trained."""

    rank: PositiveInt = 16
    """Sets the rank of the adapter's matrices."""
    alpha: PositiveFloat | None = None
    """The adapter's output is scaled by alpha / rank. The default is twice the rank."""
    targets: list[str] | None = Field(default=None, min_length=1)
    """Linear layers whose names end in one of these are adapted. The default is all but the LM head."""

    _advice = {"r": "did you mean 'rank'?", "target_modules": "did you mean 'targets'?"}


class VideoConfig(ConfigSection):
    """Says how many of a video's frames the model sees, and how large."""

    fps: PositiveFloat | None = 2.0
    """This many frames are taken for each second of video. With `null`, `max_frames` are always taken."""
    max_frames: int = Field(default=16, ge=2)
    """At most this many evenly spaced frames are taken from a video."""
    max_pixels: int = Field(default=100352, ge=_SMALLEST_IMAGE)
    """A frame with more pixels is scaled down."""


def _make_a_folder_absolute(name: Any) -> Any:
    names_a_folder = isinstance(name, str) and name != "" and anchored(name).is_dir()
    if isinstance(name, Path) or names_a_folder:
        return str(anchored(name))
    return name


ModelName = Annotated[str, Field(min_length=1), BeforeValidator(_make_a_folder_absolute)]


class ModelConfig(ConfigSection):
    """Says which model is trained, which of its weights, and how it sees media."""

    name: ModelName
    """Names a model or a LoRA adapter, on the hub or in a folder. `tiny:FAMILY` is a tiny random model."""
    lora: LoraConfig | None = None
    """Trains a LoRA adapter. Without it, the model's own weights are trained."""
    train_vision: bool = False
    """Also trains the vision encoder and its connector to the language model."""
    max_pixels: int = Field(default=1003520, ge=_SMALLEST_IMAGE)
    """An image with more pixels is scaled down."""
    min_pixels: PositiveInt | None = None
    """An image with fewer pixels is scaled up, as far as `max_pixels` allows. The default is the model's own."""
    video: VideoConfig = Field(default_factory=VideoConfig)
    """Sets how frames are taken from a video."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """The model computes in this type. `auto` is bfloat16 on a GPU that supports it, and float32 elsewhere."""
    quantize: Literal["nf4"] | None = None
    """Holds the language model's frozen linear layers in 4 bits (QLoRA). It needs `lora`, and bitsandbytes."""
    enable_thinking: bool | None = None
    """Sets the switch of that name in a chat template such as Qwen3.5's. By default, each task's `thinking` does."""

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.min_pixels and self.min_pixels > self.max_pixels:
            raise ValueError(f"min_pixels is {self.min_pixels}, above max_pixels; lower it, or raise max_pixels")
        if self.quantize and not self.lora:
            raise ValueError("4-bit weights cannot be trained; set model.lora.rank too, or remove `quantize`")
        return self
