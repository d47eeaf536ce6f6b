"""An image's size and orientation, without decoding it."""

import io
import struct
import warnings
from pathlib import Path

from PIL import ExifTags, Image

from mmrl import UserError

_START_OF_FRAME, _METADATA = (0xFFC0, 0xFFC1, 0xFFC2), 0xFFE1


def stored_shape(source: Path | bytes) -> tuple[tuple[int, int], int]:
    """The size of the pixels as stored, and the EXIF orientation."""
    try:
        with io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb") as file:
            if size := _plain_jpeg_size(file.read(4096)):
                return size, 1
            with warnings.catch_warnings(action="ignore"), Image.open(file) as image:
                # Pillow turns a TIFF upright by itself, and decodes a whole PNG to look for EXIF.
                turned = image.format != "TIFF" and (image.format != "PNG" or "exif" in image.info)
                orientation = image.getexif().get(ExifTags.Base.Orientation, 1) if turned else 1
                return image.size, orientation if orientation in range(1, 9) else 1
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UserError(
            f"cannot read {'an embedded image' if isinstance(source, bytes) else source} ({error})"
        ) from None


def _plain_jpeg_size(head: bytes) -> tuple[int, int] | None:
    """Several times faster than Pillow, which tells on 100,000 images. None unless it is a JPEG without metadata."""
    position = 2
    while head.startswith(b"\xff\xd8") and position + 9 <= len(head):
        marker, length, height, width = struct.unpack_from(">HHxHH", head, position)
        if marker in _START_OF_FRAME:
            return width, height
        if marker == _METADATA or not 0xFFC0 <= marker < 0xFFFF:
            break
        position += 2 + length
    return None
