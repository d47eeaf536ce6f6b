"""Makes jigsaw problems from unlabelled media. Cells and pieces are numbered from 1, row by row."""

from dataclasses import replace
from random import Random

from PIL.Image import Image

from mmrl import Sample, UserError, Video

Box = tuple[int, int, int, int]
_DIRECTIONS = {
    (0, -1): "to the left of it",
    (0, 1): "to the right of it",
    (-1, 0): "above it",
    (1, 0): "below it",
    (-1, -1): "above it and to the left",
    (-1, 1): "above it and to the right",
    (1, -1): "below it and to the left",
    (1, 1): "below it and to the right",
}
_CLIP_TRIM = 0.05  # at each end, so that neighbours cannot be found by matching their last and first frames


def full(sample: Sample, rows: int, columns: int, rng: Random) -> Sample:
    """The answer gives, for each cell as shown, where it was."""
    image, origins = _shuffled(sample.images[0], rows, columns, rng)
    question = f"{_grid(rows, columns)} For each cell in turn, give the number of the position that it came from."
    return replace(sample, images=[image], question=question, answer=[origin + 1 for origin in origins])


def pair(sample: Sample, rows: int, columns: int, rng: Random) -> Sample:
    image, origins = _shuffled(sample.images[0], rows, columns, rng)
    first, second = rng.sample(range(len(origins)), 2)
    offsets = zip(divmod(origins[first], columns), divmod(origins[second], columns), strict=True)
    down, right = ((one > other) - (one < other) for one, other in offsets)
    possible = [each for each in _DIRECTIONS if (rows > 1 or not each[0]) and (columns > 1 or not each[1])]
    return replace(
        sample,
        images=[image],
        question=f"{_grid(rows, columns)} In the original, seen from cell {second + 1}, where was cell {first + 1}?",
        choices=[_DIRECTIONS[each] for each in possible],
        answer="ABCDEFGH"[possible.index((down, right))],
    )


def box(sample: Sample, rows: int, columns: int, rng: Random) -> Sample:
    """Equal patches, one from each cell, change places."""
    image, cells = _cells(sample.images[0], rows, columns)
    width, height = cells[0][2] // 2, cells[0][3] // 2
    corners = [(rng.randint(cell[0], cell[2] - width), rng.randint(cell[1], cell[3] - height)) for cell in cells]
    patches = [(left, top, left + width, top + height) for left, top in corners]
    origins = rng.sample(range(len(cells)), len(cells))
    while any(place == origin for place, origin in enumerate(origins)):  # a patch left in place cannot be seen
        rng.shuffle(origins)
    asked = rng.randrange(len(cells))
    question = (
        f"The image has {rows} x {columns} cells, numbered from 1, row by row. A patch in each was moved to another "
        f"cell. Where did the patch that is now in cell {asked + 1} come from?"
    )
    return replace(
        sample, images=[_moved(image, patches, origins)], question=question, answer=list(patches[origins[asked]])
    )


def pieces(sample: Sample, rows: int, columns: int, rng: Random) -> Sample:
    """The answer gives, for each original position, which piece goes there: the inverse of `full`."""
    cells = cut(sample.images[0], rows, columns)
    origins = rng.sample(range(len(cells)), len(cells))
    question = _listed("Piece", "<image>", len(cells)) + (
        f"These are the shuffled pieces of an image with {_extent(rows, columns)}. "
        "For each position in turn, row by row, give the number of the piece that goes there."
    )
    return replace(sample, images=[cells[each] for each in origins], question=question, answer=inverse(origins))


def clips(sample: Sample, count: int, rng: Random) -> Sample:
    video = sample.videos[0]
    start, length = video.start or 0.0, video.duration() / count
    origins = rng.sample(range(count), count)
    parts = [
        Video(video.source, start + (n + _CLIP_TRIM) * length, start + (n + 1 - _CLIP_TRIM) * length) for n in origins
    ]
    question = (
        _listed("Clip", "<video>", count) + "These clips of one video are shuffled. Give their numbers in time order."
    )
    return replace(sample, videos=parts, question=question, answer=inverse(origins))


def cut(image: Image, rows: int, columns: int) -> list[Image]:
    image, cells = _cells(image, rows, columns)
    return [image.crop(cell) for cell in cells]


def _cells(image: Image, rows: int, columns: int) -> tuple[Image, list[Box]]:
    """The image, cropped to divide evenly, and its cells."""
    width, height = image.width // columns, image.height // rows
    if min(width, height) < 2:
        raise UserError(f"a {image.width} x {image.height} image is too small for {rows} x {columns} cells")
    corners = [(column * width, row * height) for row in range(rows) for column in range(columns)]
    return image.crop((0, 0, width * columns, height * rows)), [(x, y, x + width, y + height) for x, y in corners]


def _shuffled(image: Image, rows: int, columns: int, rng: Random) -> tuple[Image, list[int]]:
    image, cells = _cells(image, rows, columns)
    origins = rng.sample(range(len(cells)), len(cells))
    return _moved(image, cells, origins), origins


def _moved(image: Image, boxes: list[Box], origins: list[int]) -> Image:
    result = image.copy()
    for place, origin in zip(boxes, origins, strict=True):
        result.paste(image.crop(boxes[origin]), place)
    return result


def inverse(origins: list[int]) -> list[int]:
    return [origins.index(position) + 1 for position in range(len(origins))]


def _grid(rows: int, columns: int) -> str:
    return f"The image was cut into {_extent(rows, columns)} and shuffled. Cells are numbered from 1, row by row."


def _extent(rows: int, columns: int) -> str:
    return f"{rows} row{'s' * (rows > 1)} and {columns} column{'s' * (columns > 1)}"


def _listed(noun: str, marker: str, count: int) -> str:
    return "".join(f"{noun} {number}: {marker}\n" for number in range(1, count + 1))
