"""Takes evenly spaced frames from a video, with their true times."""

import io
from dataclasses import dataclass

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


def read_clip(video: Video, limits: VideoConfig) -> Clip:
    try:
        return _read_clip(video, limits)
    except (av.FFmpegError, IndexError, KeyError) as error:
        name = "an embedded video" if isinstance(video.source, bytes) else video.source
        raise UserError(f"cannot read {name} ({error}); replace the file or remove the row") from None


def _read_clip(video: Video, limits: VideoConfig) -> Clip:
    with av.open(io.BytesIO(video.source) if isinstance(video.source, bytes) else str(video.source), "r") as container:
        stream = container.streams.video[0]
        # Headers can lack or misstate the length, so count the packets.
        stamps = np.array(sorted(packet.pts for packet in container.demux(stream) if packet.pts is not None))
        times = (stamps - stamps[0]) * float(stream.time_base or 1)
        length = times[-1] + (times[-1] / (len(times) - 1) if len(times) > 1 else 1 / float(stream.guessed_rate or 1))
        start, end = video.start or 0.0, min(length, video.end or length)
        inside = np.flatnonzero((times >= start) & (times < end))
        places = np.linspace(0, len(inside) - 1, frame_count(len(inside), end - start, limits))
        chosen = inside[places.round().astype(int)]
        container.seek(int(stamps[chosen[0]]), stream=stream)
        frames = {}
        for frame in container.decode(stream):
            if frame.pts in stamps[chosen]:
                frames[frame.pts] = frame.to_image().rotate(frame.rotation, expand=True)  # type: ignore[no-untyped-call]
            if frame.pts == stamps[chosen[-1]]:
                break
    return Clip(
        [frames[stamp] for stamp in stamps[chosen]], tuple((times[chosen] - start).tolist()), float(end - start)
    )
