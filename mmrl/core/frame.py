"""The bridge between a label's coordinates and a model's."""

from collections.abc import Sequence
from dataclasses import dataclass

from mmrl.core.errors import UserError

NORMALISED_EXTENT = 1000


@dataclass(frozen=True)
class Frame:
    """How the model sees one image or video. Coordinates are flat lists of x, y, x, y, ...

    `Frame()` stands for an image of unknown size that the model describes in its own pixels.
    """

    size: tuple[int, int] = (0, 0)  # width and height of the original, upright
    model_size: tuple[int, int] = (0, 0)  # what the model calls the bottom right corner
    normalised: bool = False  # whether that is (1000, 1000) whatever the image
    times: tuple[float, ...] = ()  # of a video: when each frame shown was taken, in seconds from the clip's start
    duration: float = 0.0

    @classmethod
    def of(cls, size: tuple[int, int], pixels: tuple[int, int] | None) -> "Frame":
        """For a model that speaks in pixels of an image resized to `pixels`, or else from 0 to 1000."""
        return cls(size, pixels or (NORMALISED_EXTENT, NORMALISED_EXTENT), normalised=pixels is None)

    def to_model(self, coordinates: Sequence[float]) -> list[float]:
        return _rescale(coordinates, self.size, self.model_size)

    def to_original(self, coordinates: Sequence[float]) -> list[float]:
        return _rescale(coordinates, self.model_size, self.size)

    def label(self, coordinates: Sequence[float]) -> list[int]:
        """A point or a box as the model should write it: whole numbers, and a box at least one unit each way."""
        rounded: list[int] = list(
            map(round, coordinates if self.size == self.model_size else self.to_model(coordinates))
        )
        if len(rounded) == 4 and (rounded[0] == rounded[2] or rounded[1] == rounded[3]):
            for axis in (axis for axis in (0, 1) if rounded[axis] == rounded[axis + 2]):
                if 0 < self.model_size[axis] <= rounded[axis]:
                    rounded[axis] -= 1
                else:
                    rounded[axis + 2] += 1
        return rounded


def _rescale(coordinates: Sequence[float], old: tuple[int, int], new: tuple[int, int]) -> list[float]:
    if old == new:
        return list(coordinates)
    if not all((*old, *new)):
        raise UserError("coordinates from 0 to 1000 need the image's size; give the row `images` that exist")
    return [value * new[index % 2] / old[index % 2] for index, value in enumerate(coordinates)]
