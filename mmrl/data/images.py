"""Opens images as people see them: upright, in RGB, with transparency on white."""

import io
from contextlib import suppress
from pathlib import Path

from PIL import ExifTags, Image, ImageOps

from mmrl.errors import UserError

ImageSource = Path | str | bytes | Image.Image


def load_image(source: ImageSource) -> Image.Image:
    if isinstance(source, Image.Image):
        return _as_seen(source)
    try:
        with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source) as image:
            image.load()
            return _as_seen(image)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        name = "an embedded image" if isinstance(source, bytes) else source
        raise UserError(f"cannot read {name} ({error}); replace the file or remove the row") from None


def open_image(source: Path | bytes) -> Image.Image:
    """As `load_image`, but an image that needs no conversion is decoded only when its pixels are used."""
    with suppress(OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        image = Image.open(io.BytesIO(source if isinstance(source, bytes) else source.read_bytes()))
        if image.format == "JPEG" and image.mode == "RGB" and image.getexif().get(ExifTags.Base.Orientation, 1) == 1:
            return image
    return load_image(source)


def _as_seen(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
