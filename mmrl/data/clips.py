"""Reads videos in worker processes, because a stuck native decoder ignores signals and must be killed."""

from collections.abc import Callable
from functools import lru_cache
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from PIL import Image, ImageOps

from mmrl.config.data import DataConfig
from mmrl.config.model import VideoConfig
from mmrl.config.schema import Config
from mmrl.data import video as decoder
from mmrl.data.video import Clip
from mmrl.errors import UserError
from mmrl.sample import Video
from mmrl.worker import Worker

__all__ = ["Clip", "duration", "read_clip", "stills"]

_Result = TypeVar("_Result")
_IDLE: SimpleQueue[Worker] = SimpleQueue()
_TIMEOUT = DataConfig.model_fields["decode_timeout"].default
_STILL = 160, 160


def read_clip(video: Video, config: Config) -> Clip:
    return _guarded(
        decoder.decode_clip, video, config.data.decode_timeout, config.model.video, config.data.video_decoder
    )


def duration(video: Video) -> float:
    return _guarded(decoder.duration, video, _TIMEOUT)


@lru_cache(maxsize=16)  # a task draws each of a group's answers on the same frames
def stills(video: Video, count: int) -> tuple[tuple[float, Image.Image], ...]:
    clip = _guarded(decoder.decode_clip, video, _TIMEOUT, VideoConfig(fps=None, max_frames=max(2, count)))
    frames = list(dict(zip(clip.times, clip.frames, strict=True)).items())[:count]
    return tuple((time, ImageOps.contain(frame, _STILL)) for time, frame in frames)


def _guarded(function: Callable[..., _Result], video: Video, timeout: float, *arguments: Any) -> _Result:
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
