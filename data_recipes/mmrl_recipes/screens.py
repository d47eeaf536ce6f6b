"""Simple app screens, each with one instruction."""

from collections.abc import Iterator
from random import Random
from typing import Annotated, Any

from PIL import Image, ImageDraw, ImageFont
from pydantic import Field, PositiveInt

from mmrl import Sample
from mmrl_recipes._scenes import COLOURS, png

_BUTTONS = "Save", "Cancel", "Share", "Delete", "Open", "Next", "Back", "Help", "Send", "Print"
_SEARCHES = "train times", "red shoes", "weather", "pasta recipes", "cheap flights", "maps"


def screens(
    count: PositiveInt = 256, seed: int = 0, size: Annotated[int, Field(ge=128, le=4096)] = 256
) -> Iterator[Sample]:
    """A search field above four buttons. Three instructions in five are clicks; the others type or scroll."""
    for number in range(count):
        rng = Random(f"screens {seed} {number}")
        image, buttons = _draw(rng, size)
        name, search, way = rng.choice(list(buttons)), rng.choice(_SEARCHES), rng.choice(["up", "down"])
        steps: list[tuple[str, dict[str, Any]]] = [(f"Press {name}.", {"action": "click", "box": buttons[name]})] * 3
        steps.append((f"Search for {search}.", {"action": "type", "text": search}))
        steps.append((f"See what is further {way} the page.", {"action": "scroll", "text": way}))
        question, answer = steps[number % len(steps)]
        yield Sample(id=f"{seed}-{number}", task="gui_action", images=[png(image)], question=question, answer=answer)


def _draw(rng: Random, size: int) -> tuple[Image.Image, dict[str, list[int]]]:
    image, unit = Image.new("RGB", (size, size), (245, 245, 248)), size // 32
    pen, font = ImageDraw.Draw(image), ImageFont.load_default(2 * unit + 2)
    pen.rounded_rectangle((unit, unit, size - unit, 5 * unit), unit, fill="white", outline="grey")
    pen.text((2 * unit, 3 * unit), "Search", fill="grey", font=font, anchor="lm")
    buttons = {}
    for name, slot in zip(rng.sample(_BUTTONS, 4), rng.sample(range(8), 4), strict=True):
        left, top = (1 + 16 * (slot % 2) + rng.randint(0, 3)) * unit, (7 + 6 * (slot // 2)) * unit
        buttons[name] = [left, top, left + 11 * unit, top + 5 * unit]
        pen.rounded_rectangle(buttons[name], unit, fill=COLOURS[rng.choice(["blue", "green", "red", "purple"])])
        pen.text((left + 5.5 * unit, top + 2.5 * unit), name, fill="white", font=font, anchor="mm")
    return image, buttons
