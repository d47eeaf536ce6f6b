"""Takes evenly spaced frames from a video, with their true times."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import av
import numpy as np
from PIL import Image

from mmrl.config.schema import VideoConfig
from mmrl.errors import UserError
from mmrl.sample import Video

_FEWEST_FRAMES = 4


@dataclass(frozen=True)
class Clip:
    frames: list[Image.Image]
    times: tuple[float, ...]  # seconds from the clip's start
    duration: float


def frame_count(available: int, duration: float, limits: VideoConfig) -> int:
    """Qwen's rule: an even number, since its tower reads frames in pairs. A single frame is shown twice."""
    count = min(max(duration * limits.fps, _FEWEST_FRAMES), limits.max_frames, available)
    return max(2, int(count + 1e-6) // 2 * 2)


def duration(video: Video) -> float:
    with _opened(video) as container:
        start, end = _timeline(container, video)[2]
    return end - start


@contextmanager
def _opened(video: Video) -> Iterator[Any]:
    try:
        with av.open(io.BytesIO(video.source) if isinstance(video.source, bytes) else str(video.source), "r") as file:
            yield file
    except (av.FFmpegError, IndexError, KeyError) as error:
        name = "an embedded video" if isinstance(video.source, bytes) else video.source
        raise UserError(f"cannot read {name} ({error}); replace the file or remove the row") from None


def _timeline(container: Any, video: Video) -> tuple[Any, Any, tuple[float, float]]:
    """Each frame's stamp and time, and the clip's span. Headers can lack or misstate the length, so packets count."""
    stream = container.streams.video[0]
    stamps = np.array(sorted(packet.pts for packet in container.demux(stream) if packet.pts is not None))
    times = (stamps - stamps[0]) * float(stream.time_base or 1)
    length = times[-1] + (times[-1] / (len(times) - 1) if len(times) > 1 else 1 / float(stream.guessed_rate or 1))
    return stamps, times, (video.start or 0.0, float(min(length, video.end or length)))


def read_clip(video: Video, limits: VideoConfig) -> Clip:
    with _opened(video) as container:
        stream = container.streams.video[0]
        stamps, times, (start, end) = _timeline(container, video)
        inside = np.flatnonzero((times >= start) & (times < end))
        places = np.linspace(0, len(inside) - 1, frame_count(len(inside), end - start, limits))
        chosen = inside[places.round().astype(int)]
        container.seek(int(stamps[chosen[0]]), stream=stream)
        frames = {}
        for frame in container.decode(stream):
            if frame.pts in stamps[chosen]:
                frames[frame.pts] = frame.to_image().rotate(frame.rotation, expand=True)
            if frame.pts == stamps[chosen[-1]]:
                break
    return Clip(
        [frames[stamp] for stamp in stamps[chosen]], tuple((times[chosen] - start).tolist()), float(end - start)
    )
