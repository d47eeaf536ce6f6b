"""ICDAR and SROIE: for each image, lines of eight corner coordinates and then the text."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Literal

from PIL import Image, ImageOps

from mmrl import LeftOut, Sample, UserError, read_text
from mmrl_recipes._boxes import Item, Thing, numbers
from mmrl_recipes._folders import IMAGES, ByName, child, files_in
from mmrl_recipes._scenes import png

_MARGIN = 2  # pixels around a crop, since boxes often clip the letters


def icdar(
    root: Path, images: Path | None = None, boxes: Path | None = None, unit: Literal["crops", "pages"] = "crops"
) -> Iterator[Item]:
    """One row for each line of text, or for each page with its lines in the file's order."""
    pictures = ByName(images or child(root, "img", "images") or root, IMAGES)
    files = files_in(boxes or child(root, "box", "boxes", "gt") or root, {".txt", ".csv"})
    yield LeftOut("images without a box file", max(0, len(pictures.paths) - len(files)))
    for file in files:
        try:
            image = pictures.find(file.stem, file.stem.removeprefix("gt_"))
            lines = {number: line for number, line in enumerate(read_text(file).split("\n"), start=1) if line.strip()}
            things = {number: _thing(line, number) for number, line in lines.items()}
            legible = {number: thing for number, thing in things.items() if thing.label != "###"}
            yield LeftOut("lines marked ### as illegible", len(things) - len(legible))
            page = Sample(id=image.stem, task="ocr", images=[image], origin=str(file))
            if not legible:
                yield LeftOut("images whose box file has no legible line")
            elif unit == "pages":
                yield replace(page, answer="\n".join(thing.label for thing in legible.values()))
            else:
                yield from _crops(page, legible)
        except (OSError, UserError, Image.DecompressionBombError) as error:
            yield UserError(f"{file}: {error}")


def _thing(line: str, number: int) -> Thing:
    *corners, text = line.split(",", 8)  # the text may hold commas
    try:
        values = numbers(corners, 8)
    except UserError as error:
        raise UserError(f"line {number}: {error}") from None
    return Thing(text.strip(), (min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])))


def _crops(page: Sample, things: dict[int, Thing]) -> Iterator[Item]:
    with Image.open(page.images[0]) as stored:
        image = ImageOps.exif_transpose(stored)
    for number, thing in things.items():
        origin, (left, top, right, bottom) = f"{page.origin}, line {number}", thing.box
        box = (
            max(0, left - _MARGIN),
            max(0, top - _MARGIN),
            min(image.width, right + _MARGIN),
            min(image.height, bottom + _MARGIN),
        )
        if box[2] - box[0] < 1 or box[3] - box[1] < 1:
            yield UserError(f"{origin}: the box lies outside the {image.width} x {image.height} image")
            continue
        crop = png(image.crop(box).convert("RGB") if image.mode == "CMYK" else image.crop(box))
        # `group` keeps one page's lines on one side of a hold-out split.
        yield replace(
            page, id=f"{page.id}-{number}", images=[crop], answer=thing.label, extra={"group": page.id}, origin=origin
        )
