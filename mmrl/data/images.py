"""Images whose pixels are decoded only when they are used."""

import io
import threading
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from PIL import Image

from mmrl.core.errors import UserError, shortened
from mmrl.core.images import UNREADABLE, ImageSource, is_upright, load_image

__all__ = ["LazyImage", "load_image", "open_image", "size_in_bytes"]


def open_image(source: Path | bytes) -> Image.Image:
    """Works like `load_image`, but a JPEG that needs no conversion is decoded only when its pixels are used."""
    with suppress(*UNREADABLE):
        content = source if isinstance(source, bytes) else source.read_bytes()
        image = Image.open(io.BytesIO(content), formats=["JPEG"])
        if image.mode == "RGB" and is_upright(image):
            return image
    return load_image(source)


def size_in_bytes(pictures: Iterable[Image.Image]) -> int:
    # Pillow keeps an RGB pixel in four bytes.
    return sum(4 * picture.width * picture.height for picture in pictures)


class LazyImage(Image.Image):
    """An RGB image that knows its size, and decodes its source again only if somebody reads its pixels."""

    def __init__(self, source: ImageSource, size: tuple[int, int], info: dict[Any, Any]) -> None:
        super().__init__()
        self._source = source
        self._mode = "RGB"
        self._size = size
        self.info = info
        self.is_loaded = False
        self._loading = threading.Lock()  # a group's tool calls all ask for the pixels at once

    def load(self) -> Any:
        with self._loading:
            if not self.is_loaded:
                image = load_image(self._source)
                if image.size != self.size:
                    raise UserError(f"{shortened(self._source)} was replaced after the model had seen it; restore it")
                self.im = image.im
                self.is_loaded = True
        return super().load()

    def __reduce__(self) -> Any:
        """Pickles only the source, unless the pixels were loaded and so may have been drawn on."""
        if self.is_loaded:
            return Image.Image, (), self.__getstate__()
        return LazyImage, (self._source, self.size, self.info)

    def __eq__(self, other: object) -> bool:
        """Compares plain copies, because Pillow would call images of different classes unequal."""
        return isinstance(other, Image.Image) and self.copy() == other.copy()
