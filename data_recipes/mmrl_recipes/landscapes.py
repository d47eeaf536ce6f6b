"""Unlabelled pictures for jigsaw."""

from collections.abc import Iterator
from random import Random
from typing import Annotated

from PIL import Image, ImageDraw, ImageOps
from pydantic import Field, PositiveInt

from mmrl import Sample
from mmrl_recipes._scenes import COLOURS, png


def landscapes(
    count: PositiveInt = 256, seed: int = 0, size: Annotated[int, Field(ge=32, le=4096)] = 256
) -> Iterator[Sample]:
    """Sky, ground, a mountain and a house. The mountain crosses the cuts, so the pieces fit in only one way."""
    for number in range(count):
        yield Sample(
            id=f"{seed}-{number}", task="jigsaw", images=[png(_draw(Random(f"landscapes {seed} {number}"), size))]
        )


def _draw(rng: Random, size: int) -> Image.Image:
    def at(low: float, high: float) -> float:
        return size * rng.uniform(low, high)

    shades = Image.linear_gradient("L").resize((size, size))
    image = ImageOps.colorize(shades, (rng.randint(30, 90), rng.randint(100, 160), 235), "white")
    pen, horizon = ImageDraw.Draw(image), at(0.68, 0.8)
    pen.circle((at(0.1, 0.9), at(0.08, 0.2)), at(0.04, 0.08), fill=COLOURS["yellow"])
    slopes = [(at(0.0, 0.15), horizon), (at(0.44, 0.56), at(0.1, 0.28)), (at(0.85, 1.0), horizon)]
    pen.polygon(slopes, fill=(rng.randint(80, 140),) * 3)
    pen.rectangle((0, horizon, size, size), fill=(rng.randint(50, 130), rng.randint(130, 180), 60))
    left, top, side = at(0.05, 0.8), horizon + at(-0.02, 0.06), at(0.08, 0.14)
    pen.rectangle((left, top, left + side, top + side), fill=COLOURS[rng.choice(["red", "orange", "purple"])])
    pen.polygon([(left, top), (left + side / 2, top - side / 2), (left + side, top)], fill=COLOURS["black"])
    return image
