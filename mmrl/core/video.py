"""Takes evenly spaced frames from a video, with their true times."""

import io
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import av
import numpy as np
from PIL import Image

from mmrl.core.errors import UserError
from mmrl.core.sample import Video

_FEWEST_FRAMES = 4
# Not all that FFmpeg reads: a playlist would have it open other files and URLs.
_CONTAINERS = "mov,mp4,matroska,webm,avi,mpegts,mpeg,flv,asf,ogg,gif,h264,hevc"


class FrameLimits(Protocol):
    """The settings that decide how many frames are taken. `model.video` in a config has them."""

    fps: float | None
    max_frames: int


@dataclass(frozen=True)
class Clip:
    frames: list[Image.Image]
    times: tuple[float, ...]  # seconds from the clip's start
    duration: float


@dataclass(frozen=True)
class ResizedMedia:
    """A row's images and clips at the size that the model reads."""

    images: list[Image.Image]
    clips: list[Clip]

    @property
    def pictures(self) -> list[Image.Image]:
        return [*self.images, *(frame for clip in self.clips for frame in clip.frames)]


@dataclass(frozen=True)
class _Timeline:
    """Read from the packets, because headers can lack or misstate the length."""

    times: list[float]  # of each frame, in order
    stamps: list[int] | None  # None where the container does not say when frames are shown
    keyframes: list[int]  # their stamps
    start: float  # of the clip
    end: float


def frame_count(available: int, duration: float, limits: FrameLimits) -> int:
    """Qwen's rule: an even number, since its tower reads frames in pairs. A single frame is shown twice."""
    wanted = limits.max_frames if limits.fps is None else max(duration * limits.fps, _FEWEST_FRAMES)
    return max(2, int(min(wanted, limits.max_frames, available) + 1e-6) // 2 * 2)


def name_of(video: Video) -> str:
    return "an embedded video" if isinstance(video.source, bytes) else str(video.source)


def duration(video: Video) -> float:
    timeline = _timeline(video)
    return timeline.end - timeline.start


def decode_clip(video: Video, limits: FrameLimits, decoder: str = "pyav") -> Clip:
    timeline = _timeline(video)
    times, length = timeline.times, timeline.end - timeline.start
    # A clip shorter than a frame shows the frame that is on screen.
    first, last = (bisect_right(times, time - 1e-9) for time in (timeline.start, timeline.end))
    inside = range(first, last) or range(first - 1, first)
    places = np.linspace(0, len(inside) - 1, frame_count(len(inside), length, limits))
    chosen = [inside[round(place)] for place in places]
    if decoder == "decord":
        frames = _with_decord(video, timeline, chosen)
    else:
        frames = _by_seeking(video, timeline, chosen) or _in_one_pass(video, timeline, chosen)
    # Where a frame did not decode, the one before it stands in, at its own time.
    shown = [max((each for each in frames if each <= number), default=min(frames)) for number in chosen]
    return Clip([frames[n] for n in shown], tuple(max(0.0, times[n] - timeline.start) for n in shown), length)


@contextmanager
def _opened(video: Video) -> Iterator[tuple[Any, Any]]:
    source = io.BytesIO(video.source) if isinstance(video.source, bytes) else f"file:{video.source}"
    try:
        with av.open(
            source, "r", container_options={"format_whitelist": _CONTAINERS}, metadata_errors="ignore"
        ) as file:
            if not file.streams.video:
                raise ValueError("it has no video stream")
            yield file, file.streams.video[0]
    except (av.FFmpegError, OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise UserError(f"cannot read {name_of(video)} ({reason}); replace the file or remove the row") from None


def _timeline(video: Video) -> _Timeline:
    with _opened(video) as (container, stream):
        packets = [
            (each.pts, each.is_keyframe) for each in container.demux(stream) if each.size and not each.is_discard
        ]
        if not packets:
            raise ValueError("it has no frames")
        rate, stamps = float(stream.guessed_rate or 25), sorted({stamp for stamp, _ in packets} - {None})
        timed = len(stamps) == len(packets) and container.format.name != "avi"  # AVI numbers frames in decoding order
        times = (
            [float((s - stamps[0]) * stream.time_base) for s in stamps]
            if timed
            else [n / rate for n in range(len(packets))]
        )
        length = times[-1] + (times[-1] / (len(times) - 1) if len(times) > 1 else 1 / rate)
        if (video.start or 0) >= length:
            raise ValueError(f"it ends at {length:.2f} s, before the clip's start")
    keyframes = sorted(stamp for stamp, is_keyframe in packets if is_keyframe and timed)
    return _Timeline(times, stamps if timed else None, keyframes, video.start or 0.0, min(length, video.end or length))


def _by_seeking(video: Video, timeline: _Timeline, chosen: Sequence[int]) -> dict[int, Image.Image] | None:
    """Decodes only from the keyframe before each frame. None if the file's index does not lead to them."""
    if timeline.stamps is None:
        return None
    frames, position = {}, None
    with _opened(video) as (container, stream):
        for number in sorted(set(chosen)):
            stamp = timeline.stamps[number]
            keyframe = (
                timeline.keyframes[max(0, bisect_right(timeline.keyframes, stamp) - 1)] if timeline.keyframes else stamp
            )
            try:
                if position is None or keyframe > position:
                    container.seek(min(keyframe, stamp), stream=stream)
                    decoding = container.decode(stream)
                frame = next((each for each in decoding if each.pts is None or each.pts >= stamp), None)
            except av.FFmpegError:
                return None
            if frame is None or frame.pts != stamp:
                return None
            frames[number], position = _upright(frame), stamp
    return frames


def _in_one_pass(video: Video, timeline: _Timeline, chosen: Sequence[int]) -> dict[int, Image.Image]:
    frames, waiting = {}, sorted(set(chosen))
    with _opened(video) as (container, stream):
        previous = None
        for count, frame in enumerate(_decodable(container, stream)):
            number = (
                max(0, bisect_right(timeline.stamps, frame.pts) - 1)
                if timeline.stamps and frame.pts is not None
                else count
            )
            while waiting and waiting[0] <= number:
                at, picture = previous if previous and waiting[0] < number else (number, frame)
                frames[min(at, len(timeline.times) - 1)] = _upright(picture)
                waiting.pop(0)
            previous = number, frame
            if not waiting:
                return frames
        if previous is None or timeline.times[previous[0]] < 0.9 * timeline.times[waiting[-1]] - 1:
            reached = timeline.times[previous[0]] if previous else 0
            raise ValueError(f"it decodes only as far as {reached:.1f} s of {timeline.times[-1]:.1f} s")
        return frames | {previous[0]: _upright(previous[1])}


def _decodable(container: Any, stream: Any) -> Iterator[Any]:
    for packet in container.demux(stream):
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            continue


def _upright(frame: Any) -> Image.Image:
    image: Image.Image = frame.to_image()
    return image.rotate(frame.rotation, expand=True) if frame.rotation else image


def _with_decord(video: Video, timeline: _Timeline, chosen: Sequence[int]) -> dict[int, Image.Image]:
    import decord

    try:
        source = io.BytesIO(video.source) if isinstance(video.source, bytes) else str(video.source)
        reader = decord.VideoReader(source, num_threads=1)
        if len(reader) != len(timeline.times):
            raise ValueError(f"it counts {len(reader)} frames where there are {len(timeline.times)}")
        return {number: Image.fromarray(reader[number].asnumpy()) for number in sorted(set(chosen))}
    except (decord.DECORDError, RuntimeError, ValueError) as error:
        raise UserError(f"decord cannot read {name_of(video)} ({error}); set data.video_decoder=pyav") from None
