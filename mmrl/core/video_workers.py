"""Reads videos in worker processes, because a stuck native decoder ignores signals and must be killed."""

from collections.abc import Callable
from functools import lru_cache
from queue import Empty, SimpleQueue
from types import SimpleNamespace
from typing import Any, TypeVar

from PIL import Image, ImageOps

from mmrl.core import video as decoder
from mmrl.core.errors import UserError
from mmrl.core.sample import Video
from mmrl.core.worker import Worker

DECODE_TIMEOUT = 120.0  # seconds
_Result = TypeVar("_Result")
_IDLE: SimpleQueue[Worker] = SimpleQueue()
_STILL = 160, 160


def duration(video: Video) -> float:
    return in_a_worker(decoder.duration, video, DECODE_TIMEOUT)


@lru_cache(maxsize=16)  # a task draws each of a group's answers on the same frames
def stills(video: Video, count: int) -> tuple[tuple[float, Image.Image], ...]:
    clip = in_a_worker(decoder.decode_clip, video, DECODE_TIMEOUT, SimpleNamespace(fps=None, max_frames=max(2, count)))
    frames = list(dict(zip(clip.times, clip.frames, strict=True)).items())[:count]
    return tuple((time, ImageOps.contain(frame, _STILL)) for time, frame in frames)


def in_a_worker(function: Callable[..., _Result], video: Video, timeout: float, *arguments: Any) -> _Result:
    try:
        worker = _IDLE.get_nowait()
    except Empty:
        worker = Worker()
    try:
        return worker.call(timeout, function, video, *arguments)
    except (TimeoutError, ChildProcessError) as error:
        mend = "re-encode or remove it" + ", or raise data.decode_timeout" * (function is decoder.decode_clip)
        raise UserError(f"cannot read {decoder.name_of(video)}: the decoder {error}; {mend}") from None
    finally:
        _IDLE.put(worker)
