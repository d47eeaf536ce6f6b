"""BCCD's white blood cells as grounding rows, with the replies that the cold start shows."""

from dataclasses import replace
from pathlib import Path
from typing import Literal

from PIL import Image, ImageOps

from mmrl import Frame, Sample, register_recipe
from mmrl.core.registry import RECIPES
from rows import Part

Reply = Literal["place", "place and box", "box"]


@register_recipe("white_cells")
def white_cells(root: Path, part: Part, reply: Reply | None = None):
    """Yields the photos that have exactly one white cell. Those of BCCD's own `val` list are reported on.

    A training photo comes in four mirror images. Unlike random crops, those are encoded only once.
    """
    split = "val" if part == "report" else "train"
    found = RECIPES.get("voc")(root / "voc_bccd", split=split, task="grounding", classes=["WBC"])
    photos = [each for each in found if isinstance(each, Sample) and each.answer is not None]
    if part == "tune":
        photos = photos[::6]
    elif part == "train":
        del photos[::6]
    for photo in photos:
        asked = replace(photo, question="the purple cell")
        for view in _mirror_images(asked) if part == "train" else [asked]:
            if reply:  # such a reply is no box, so it must not be scored against one
                view = Sample(
                    question=view.question,
                    images=view.images,
                    id=view.id,
                    task=view.task,
                    completion=_reply(view, reply),
                )
            yield view


def _mirror_images(photo):
    with Image.open(photo.images[0]) as opened:
        image = opened.convert("RGB")
    left, top, right, bottom = photo.answer
    sideways = [(image, left, right), (ImageOps.mirror(image), image.width - right, image.width - left)]
    for number, (view, x1, x2) in enumerate(sideways):
        yield replace(photo, id=f"{photo.id}-{number}0", images=[view], answer=[x1, top, x2, bottom])
        upside_down = [x1, image.height - bottom, x2, image.height - top]
        yield replace(photo, id=f"{photo.id}-{number}1", images=[ImageOps.flip(view)], answer=upside_down)


def _reply(view, reply):
    """A box is rounded to hundreds, since a small model can only learn the other digits by heart."""
    box = Frame.of(view.images[0].size, None).to_model(view.answer)
    row = ("top", "middle", "bottom")[_band((box[1] + box[3]) / 2)]
    column = ("left", "center", "right")[_band((box[0] + box[2]) / 2)]
    place = f"It is in the {row} {column}"
    rounded = str([round(value / 100) * 100 for value in box])
    return {"place": place, "place and box": f"{place}: {rounded}", "box": rounded}[reply]


def _band(centre):
    """The middle band is the narrowest, since a cell's centre is seldom near the edge."""
    return (centre > 400) + (centre > 600)
