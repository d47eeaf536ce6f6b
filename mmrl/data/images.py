"""Opens images as people see them: upright, in RGB, with transparency on white."""

import io
from pathlib import Path

from PIL import Image, ImageOps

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


def _as_seen(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
