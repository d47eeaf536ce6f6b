"""A page of thumbnails: the pictures as the model is given them, with the labels drawn on."""

import textwrap
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

_COLUMNS, _SIDE, _GAP, _LINE = 4, 320, 10, 15
_CAPTION_LINES = 6


def card(pictures: Sequence[Image.Image], captions: Sequence[str]) -> Image.Image:
    """Several pictures, such as a video's frames, share the card in a grid."""
    sheet = Image.new("RGB", (_SIDE, _SIDE + _CAPTION_LINES * _LINE + 6), "white")
    sheet.paste((225, 225, 225), (0, 0, _SIDE, _SIDE))
    across = next(n for n in range(1, 99) if n * n >= len(pictures))
    cell = _SIDE // across
    for number, picture in enumerate(pictures):
        scale = (cell - 2) / max(picture.size)
        small = picture.resize((max(1, round(picture.width * scale)), max(1, round(picture.height * scale))))
        sheet.paste(small, (number % across * cell + 1, number // across * cell + 1))
    lines = [line for caption in captions for line in textwrap.wrap(caption[:200], 48, max_lines=2, placeholder="...")]
    pen, font = ImageDraw.Draw(sheet), _font()
    for number, line in enumerate(lines[:_CAPTION_LINES]):
        pen.text((2, _SIDE + 3 + number * _LINE), line, fill="black", font=font)
    return sheet


def save_sheet(cards: Sequence[Image.Image], path: Path) -> None:
    width, height = cards[0].width + _GAP, cards[0].height + _GAP
    sheet = Image.new(
        "RGB", (min(len(cards), _COLUMNS) * width + _GAP, -(-len(cards) // _COLUMNS) * height + _GAP), "white"
    )
    for number, each in enumerate(cards):
        sheet.paste(each, (_GAP + number % _COLUMNS * width, _GAP + number // _COLUMNS * height))
    path.parent.mkdir(parents=True, exist_ok=True)
    sheet.save(path)


def _font() -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    for name in "DejaVuSans.ttf", "Arial Unicode.ttf":  # Pillow's own has little beyond ASCII
        with suppress(OSError):
            return ImageFont.truetype(name, 11)
    return ImageFont.load_default(12)
