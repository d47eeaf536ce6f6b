"""Draws the page of thumbnails that `mmrl check` saves: the pictures as the model gets them, with their labels."""

import math
import textwrap
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

_COLUMNS = 4
_CAPTION_LINES = 6
# These are in pixels.
_CARD_SIDE = 320
_GAP = 10
_LINE_HEIGHT = 15


def card(pictures: Sequence[Image.Image], captions: Sequence[str]) -> Image.Image:
    """Draws one row's pictures above its captions. Several pictures, such as a video's frames, form a square grid."""
    canvas = Image.new("RGB", (_CARD_SIDE, _CARD_SIDE + _CAPTION_LINES * _LINE_HEIGHT + 6), "white")
    canvas.paste((225, 225, 225), (0, 0, _CARD_SIDE, _CARD_SIDE))
    columns = max(1, math.ceil(math.sqrt(len(pictures))))
    cell_side = _CARD_SIDE // columns
    for index, picture in enumerate(pictures):
        scale = (cell_side - 2) / max(picture.size)
        width = max(1, round(picture.width * scale))
        height = max(1, round(picture.height * scale))
        row, column = divmod(index, columns)
        canvas.paste(picture.resize((width, height)), (column * cell_side + 1, row * cell_side + 1))

    lines = []
    for caption in captions:
        lines += textwrap.wrap(caption[:200], width=48, max_lines=2, placeholder="...")
    pen = ImageDraw.Draw(canvas)
    font = _font()
    for index, line in enumerate(lines[:_CAPTION_LINES]):
        pen.text((2, _CARD_SIDE + 3 + index * _LINE_HEIGHT), line, fill="black", font=font)
    return canvas


def save_sheet(cards: Sequence[Image.Image], path: Path) -> None:
    """Lays the cards out in a grid, and saves it as one picture."""
    cell_width = cards[0].width + _GAP
    cell_height = cards[0].height + _GAP
    columns = min(len(cards), _COLUMNS)
    rows = math.ceil(len(cards) / _COLUMNS)
    sheet = Image.new("RGB", (columns * cell_width + _GAP, rows * cell_height + _GAP), "white")
    for index, card_image in enumerate(cards):
        row, column = divmod(index, _COLUMNS)
        sheet.paste(card_image, (_GAP + column * cell_width, _GAP + row * cell_height))
    path.parent.mkdir(parents=True, exist_ok=True)
    sheet.save(path)


def _font() -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    """Returns a system font if there is one, since Pillow's built-in font has little beyond ASCII."""
    for name in ("DejaVuSans.ttf", "Arial Unicode.ttf"):
        with suppress(OSError):
            return ImageFont.truetype(name, 11)
    return ImageFont.load_default(12)
