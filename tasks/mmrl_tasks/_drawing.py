"""Pictures of an answer beside its label: the label in green, and the answer in red where it differs."""

from collections.abc import Iterable, Sequence

from PIL import Image, ImageDraw, ImageFont

from mmrl import Context, Sample
from mmrl_rewards import Region
from mmrl_rewards.text import class_name
from mmrl_tasks._labels import frame_of

_GREEN, _RED = (0, 210, 0), (230, 30, 30)
_STRIP_WIDTH, _BAR = 640, 16


def draw_regions(
    sample: Sample, context: Context, true: Iterable[Region], predicted: Iterable[Region] | None, image: int = 0
) -> Image.Image | None:
    """`true` is in the original's pixels, and `predicted` as the model wrote it."""
    if not sample.images:
        return None
    picture: Image.Image = sample.images[image].copy()
    frame, true = frame_of(context, image), list(true)
    exact = [(frame.label(each.coordinates), class_name(each.label or "")) for each in true]
    for each in predicted or []:
        is_here = len(sample.images) == 1 or each.image in (None, image)
        if is_here and not any((list(each.coordinates), name) in exact for name in ("", class_name(each.label or ""))):
            _mark(picture, each._replace(coordinates=tuple(frame.to_original(each.coordinates))), _RED)
    for each in true:
        _mark(picture, each, _GREEN)
    return picture


def draw_spans(
    sample: Sample, context: Context, true: Iterable[Sequence[float]], predicted: Sequence[float] | None
) -> Image.Image:
    """The video's frames over its time line, with a bar for the label and one for the answer."""
    frame = context.frames[-1]
    stills, length = [still for _, still in sample.videos[0].stills(min(len(frame.times) or 8, 8))], frame.duration
    width = _STRIP_WIDTH // len(stills)
    height = min(2 * width, max(1, width * stills[0].height // stills[0].width))
    picture = Image.new("RGB", (_STRIP_WIDTH, height + 3 * _BAR), "white")
    pen = ImageDraw.Draw(picture)
    for number, still in enumerate(stills):
        picture.paste(still.resize((width, height)), (number * width, 0))
        pen.rectangle((number * width, 0, (number + 1) * width - 1, height), outline="grey")
    for row, (spans, colour) in enumerate([(true, _GREEN), ([predicted] if predicted else [], _RED)]):
        for span in spans:
            left, right = (min(max(time / length, 0), 1) * (_STRIP_WIDTH - 1) for time in sorted(span))
            pen.rectangle((left, height + row * _BAR + 3, right, height + (row + 1) * _BAR), fill=colour)
    for share, anchor in (0, "ld"), (0.5, "md"), (1, "rd"):
        pen.text(
            (share * _STRIP_WIDTH, picture.height), f"{share * length:.1f} s", "black", anchor=anchor, font_size=12
        )
    return picture


def draw_pieces(pieces: Sequence[Image.Image], are_right: Sequence[bool], columns: int) -> Image.Image:
    """A grid, row by row, with each piece framed by whether it is in its place."""
    width, height = pieces[0].size
    picture = Image.new("RGB", (columns * width, -(-len(pieces) // columns) * height), "white")
    for number, (piece, is_right) in enumerate(zip(pieces, are_right, strict=True)):
        left, top = number % columns * width, number // columns * height
        picture.paste(piece.resize((width, height)), (left, top))
        _mark(picture, Region((left, top, left + width - 1, top + height - 1)), _GREEN if is_right else _RED)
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
