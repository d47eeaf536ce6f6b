"""What code outside mmrl must do to a picture, so that an export's processor gives the input that training had."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

from PIL import Image


@dataclass(frozen=True)
class PlainMedia:
    """The model card prints the source of these functions, so that it cannot differ from what training runs.

    They may call each other, `math` and transformers, and their annotations may use only built-in types.
    """

    size: partial[tuple[int, int]] | None = None  # gives a picture's new size; None if the processor finds that
    resample: Image.Resampling = Image.Resampling.BICUBIC
    options: dict[str, Any] = field(default_factory=dict)  # for the processor's call
    attributes: dict[str, int] = field(default_factory=dict)  # of the processor, which has no option for them
    metadata: partial[dict[str, Any]] | None = None  # gives a video's metadata from its frames' times and its length
    captions: partial[list[str]] | None = None  # instead gives the text around its frames, which go in as images
