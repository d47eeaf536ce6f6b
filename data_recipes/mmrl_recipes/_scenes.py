"""Coloured shapes on a plain ground, for the recipes that draw their own data."""

import io
from dataclasses import dataclass
from random import Random

from PIL import Image, ImageDraw

COLOURS = {
    "red": (215, 40, 40),
    "green": (40, 160, 60),
    "blue": (45, 85, 220),
    "yellow": (235, 195, 20),
    "purple": (145, 55, 185),
    "orange": (245, 130, 25),
    "black": (30, 30, 30),
}
WHITE = 255, 255, 255
KINDS = "circle", "square", "triangle"
_LOOKS = [(kind, colour) for kind in KINDS for colour in COLOURS]


@dataclass(frozen=True)
class Shape:
    kind: str
    colour: str
    box: tuple[int, int, int, int]

    @property
    def name(self) -> str:
        return f"{self.colour} {self.kind}"


def scatter(rng: Random, count: int, size: int) -> list[Shape]:
    """Shapes that do not touch, no two alike. Their sizes do not depend on how many there are."""
    looks = rng.sample(_LOOKS, count)
    sides = [round(size * rng.uniform(0.12, 0.26)) for _ in looks]
    gap = size // 40
    for _ in range(10_000):
        boxes: list[tuple[int, int, int, int]] = []
        for side in sides:
            places = ((rng.randint(gap, size - side - gap), rng.randint(gap, size - side - gap)) for _ in range(100))
            candidates = ((x, y, x + side, y + side) for x, y in places)
            if box := next((box for box in candidates if all(_apart(box, other, gap) for other in boxes)), None):
                boxes.append(box)
        if len(boxes) == count:
            return [Shape(kind, colour, box) for (kind, colour), box in zip(looks, boxes, strict=True)]
    raise ValueError(f"{count} shapes do not fit in one scene; ask for fewer")


def on_grid(rng: Random, count: int, size: int, grid: int) -> list[Shape]:
    """Shapes that each fill a cell, no two alike."""
    if count > grid**2:
        raise ValueError(f"{count} shapes do not fit in {grid} x {grid} cells; ask for fewer, or raise `grid`")
    cell, gap = size // grid, max(1, size // grid // 12)
    corners = [(number % grid * cell, number // grid * cell) for number in rng.sample(range(grid**2), count)]
    boxes = [(left + gap, top + gap, left + cell - gap, top + cell - gap) for left, top in corners]
    return [Shape(kind, colour, box) for (kind, colour), box in zip(rng.sample(_LOOKS, count), boxes, strict=True)]


def _apart(first: tuple[int, ...], second: tuple[int, ...], gap: int) -> bool:
    return any(first[axis + 2] + gap <= second[axis] or second[axis + 2] + gap <= first[axis] for axis in (0, 1))


def paint(shapes: list[Shape], size: int, ground: tuple[int, ...] = WHITE) -> Image.Image:
    image = Image.new("RGB", (size, size), ground)
    pen = ImageDraw.Draw(image)
    for shape in shapes:
        left, top, right, bottom = shape.box
        right, bottom = right - 1, bottom - 1  # Pillow includes the far corner
        if shape.kind == "triangle":
            pen.polygon([(left, bottom), (right, bottom), ((left + right) // 2, top)], fill=COLOURS[shape.colour])
        else:
            fill = pen.ellipse if shape.kind == "circle" else pen.rectangle
            fill((left, top, right, bottom), fill=COLOURS[shape.colour])
    return image


def png(image: Image.Image) -> bytes:
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=3)
    return file.getvalue()
