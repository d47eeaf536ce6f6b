"""Pictures of an answer beside its label: the label in green, and the answer in red where it differs."""

from collections.abc import Iterable

from PIL import Image, ImageDraw, ImageFont

from mmrl import Context, Sample
from mmrl_rewards import Region
from mmrl_tasks._labels import frame_of


def draw_regions(
    sample: Sample, context: Context, true: Iterable[Region], predicted: Iterable[Region] | None, image: int = 0
) -> Image.Image | None:
    """`true` is in the original's pixels, and `predicted` as the model wrote it."""
    if not sample.images:
        return None
    picture: Image.Image = sample.images[image].copy()
    frame, true = frame_of(context, image), list(true)
    exact = {tuple(frame.label(each.coordinates)) for each in true}
    wrong = [each for each in predicted or [] if each.coordinates not in exact]
    for each in wrong:
        _mark(picture, each._replace(coordinates=tuple(frame.to_original(each.coordinates))), (230, 30, 30))
    for each in true:
        _mark(picture, each, (0, 210, 0))
    return picture


def _mark(picture: Image.Image, region: Region, colour: tuple[int, int, int]) -> None:
    pen, line = ImageDraw.Draw(picture), max(1, round(max(picture.size) / 160))
    xs, ys = (
        [min(max(value, 0), side) for value in sorted(region.coordinates[axis::2])]
        for axis, side in enumerate(picture.size)
    )
    if len(xs) == 1:
        pen.circle((xs[0], ys[0]), 2 * line, fill=colour, outline="white")
    else:
        pen.rectangle((xs[0], ys[0], xs[1], ys[1]), outline=colour, width=line)
    if region.label:
        font = ImageFont.load_default(max(8, 6 * line))
        pen.text((xs[0] + line, ys[0] + line), region.label[:40], "white", font, stroke_width=1, stroke_fill="black")
