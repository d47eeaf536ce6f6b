"""Opens images as people see them: upright, in RGB, with transparency on white."""

import io
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from mmrl.core.errors import UserError

ImageSource = Path | str | bytes | Image.Image
# Not all that Pillow reads: for EPS, say, it would run a PostScript interpreter.
_FORMATS = "JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM", "JPEG2000"
_UNREADABLE = OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError
# Pillow refuses more than 179 million pixels, which is our limit too. It would also warn from half of that.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def load_image(source: ImageSource) -> Image.Image:
    """An animation or a multi-page file gives its first picture."""
    if isinstance(source, Image.Image):
        return _as_seen(source)
    try:
        with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source, formats=_formats()) as image:
            return _as_seen(image)
    except _UNREADABLE as error:
        name = "an embedded image" if isinstance(source, bytes) else source
        unknown = isinstance(error, UnidentifiedImageError)
        reason = f"it is none of {', '.join(_FORMATS)}" if unknown else error
        raise UserError(f"cannot read {name} ({reason}); replace the file or remove the row") from None


def open_image(source: Path | bytes) -> Image.Image:
    """As `load_image`, but a JPEG that needs no conversion is decoded only when its pixels are used."""
    with suppress(*_UNREADABLE):
        image = Image.open(io.BytesIO(source if isinstance(source, bytes) else source.read_bytes()), formats=["JPEG"])
        if image.mode == "RGB" and image.getexif().get(ExifTags.Base.Orientation, 1) == 1:
            return image
    return load_image(source)


class LazyImage(Image.Image):
    """An RGB image that knows its size, and decodes its source again only if somebody reads its pixels."""

    def __init__(self, source: ImageSource, size: tuple[int, int], info: dict[Any, Any]) -> None:
        super().__init__()
        self._source = source
        self._mode = "RGB"
        self._size = size
        self.info = info
        self.is_loaded = False

    def load(self) -> Any:
        if not self.is_loaded:
            image = load_image(self._source)
            if image.size != self.size:
                raise UserError(f"{self._source!s} was replaced after the model had seen it; restore it")
            self.im = image.im
            self.is_loaded = True
        return super().load()

    def __reduce__(self) -> Any:
        if self.is_loaded:  # the pixels may have been drawn on
            return Image.Image, (), self.__getstate__()
        return LazyImage, (self._source, self.size, self.info)

    def __eq__(self, other: object) -> bool:
        """Pillow would call images of different classes unequal."""
        return isinstance(other, Image.Image) and self.copy() == other.copy()


def _formats() -> list[str]:
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]


def _as_seen(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        image = _eight_bit(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _eight_bit(image: Image.Image) -> Image.Image:
    """Pillow would clip at 255 and leave a white picture. White is the first usual full scale that holds the values."""
    values = np.nan_to_num(np.asarray(image, dtype=np.float32), posinf=0).clip(0)
    peak = float(values.max())
    scales = [1] * (image.mode == "F") + [255, 4095, 65535]
    white = next((scale for scale in scales if peak <= scale), peak)
    return Image.fromarray((values * (255 / white)).round().astype(np.uint8))
