"""Short videos in which a shape crosses the screen."""

from collections.abc import Iterator
from dataclasses import replace
from random import Random
from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from mmrl import Sample, Video
from mmrl_recipes._scenes import COLOURS, Shape, paint, scatter

_FPS = 2
_DIRECTIONS = "left", "right", "up", "down"


def moving_shapes(
    task: Literal["video_qa", "temporal_grounding", "jigsaw"] = "video_qa",
    count: PositiveInt = 64,
    seed: int = 0,
    size: Annotated[int, Field(ge=32, le=1024)] = 128,
    seconds: Annotated[int, Field(ge=2, le=120)] = 8,
    ask: Literal["direction", "first_colour"] = "direction",
) -> Iterator[Sample]:
    """`video_qa` asks which way it goes, or which colour it had before it changed half way. For `temporal_grounding` it
    is in view for only part of the time.
    """
    if ask != "direction" and task != "video_qa":
        raise ValueError("`ask` is for video_qa")
    for number in range(count):
        rng = Random(f"moving_shapes {seed} {number}")
        (shape,) = scatter(rng, 1, size)
        direction = "right" if task == "jigsaw" else _DIRECTIONS[number % 4]  # so that clips have one right order
        start, end = sorted(rng.sample(range(seconds + 1), 2)) if task == "temporal_grounding" else (0, seconds)
        later = rng.choice(sorted(COLOURS.keys() - {shape.colour})) if ask == "first_colour" else shape.colour
        frames = []
        for frame in range(seconds * _FPS):
            share = frame / (seconds * _FPS - 1)
            moved = replace(_moved(shape, direction, share, size), colour=shape.colour if share < 0.5 else later)
            frames.append(paint([moved] if start <= frame / _FPS < end else [], size))
        sample = Sample(id=f"{seed}-{number}", task=task, videos=[Video.from_frames(frames, _FPS)])
        if ask == "first_colour":
            sample = replace(sample, question="What colour is the shape at the start?", answer=shape.colour)
        elif task == "video_qa":
            sample = replace(sample, question="Which way does the shape move?", choices=_DIRECTIONS, answer=direction)
        elif task == "temporal_grounding":
            sample = replace(sample, question=f"the {shape.name} is in view", answer=[start, end])
        yield sample


def _moved(shape: Shape, direction: str, share: float, size: int) -> Shape:
    left, top, right, _ = shape.box
    side = right - left
    along = round((size - side) * (share if direction in ("right", "down") else 1 - share))
    left, top = (along, top) if direction in ("left", "right") else (left, along)
    return replace(shape, box=(left, top, left + side, top + side))
