"""Takes evenly spaced frames from a video, with their true times.

A frame's number is its place in the order in which frames are shown. Its stamp is its presentation timestamp, in the
stream's own unit of time.
"""

import io
from bisect import bisect_right
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import av
import numpy as np
from PIL import Image

from mmrl.core.errors import UserError
from mmrl.core.sample import Video

_MIN_FRAMES = 4
# FFmpeg reads more than these, but a playlist, for example, would have it open other files and URLs.
_CONTAINERS = "mov,mp4,matroska,webm,avi,mpegts,mpeg,flv,asf,ogg,gif,h264,hevc"


class FrameLimits(Protocol):
    """The settings that decide how many frames are taken. `model.video` in a config has them."""

    fps: float | None
    max_frames: int


@dataclass(frozen=True)
class Clip:
    """The frames that were taken from a video."""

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
        """Returns the images, then every clip's frames."""
        pictures = list(self.images)
        for clip in self.clips:
            pictures.extend(clip.frames)
        return pictures


@dataclass(frozen=True)
class _Timeline:
    """Says when each of a file's frames is shown. It comes from the packets, as headers can misstate the length."""

    times: list[float]  # in seconds, by frame number
    stamps: list[int] | None  # by frame number, or None if the container does not say when frames are shown
    keyframes: list[int]  # the stamps of the frames that decoding can start from
    start: float  # where the clip starts in the file, in seconds
    end: float


def frame_count(available: int, duration: float, limits: FrameLimits) -> int:
    """Returns how many frames to take, by Qwen's rule.

    The number is even, since Qwen's vision encoder reads frames in pairs. A single frame is shown twice.
    """
    wanted = limits.max_frames if limits.fps is None else max(duration * limits.fps, _MIN_FRAMES)
    count = int(min(wanted, limits.max_frames, available) + 1e-6)
    return max(2, count // 2 * 2)


def name_of(video: Video) -> str:
    """Returns what a message calls the video."""
    return "an embedded video" if isinstance(video.source, bytes) else str(video.source)


def duration(video: Video) -> float:
    """Returns the clip's length in seconds, without decoding any frame."""
    timeline = _timeline(video)
    return timeline.end - timeline.start


def decode_clip(video: Video, limits: FrameLimits, decoder: str = "pyav") -> Clip:
    """Returns evenly spaced frames of the video, upright and at full size. Raises UserError if it cannot be read."""
    timeline = _timeline(video)
    chosen = _choose_frames(timeline, limits)
    if decoder == "decord":
        decoded = _with_decord(video, timeline, chosen)
    else:
        decoded = _by_seeking(video, timeline, chosen) or _in_one_pass(video, timeline, chosen)
    frames = []
    times = []
    for number in chosen:
        shown = _nearest_decoded(number, decoded)
        frames.append(decoded[shown])
        times.append(max(0.0, timeline.times[shown] - timeline.start))
    return Clip(frames, tuple(times), timeline.end - timeline.start)


def _choose_frames(timeline: _Timeline, limits: FrameLimits) -> list[int]:
    """Returns the numbers of evenly spaced frames between the clip's start and its end."""
    first = bisect_right(timeline.times, timeline.start - 1e-9)
    stop = bisect_right(timeline.times, timeline.end - 1e-9)
    inside = range(first, stop)
    if not inside:
        # A clip that is shorter than a frame shows the frame that is on screen.
        inside = range(first - 1, first)
    count = frame_count(len(inside), timeline.end - timeline.start, limits)
    places = np.linspace(0, len(inside) - 1, count)
    return [inside[round(place)] for place in places]


def _nearest_decoded(number: int, decoded: Collection[int]) -> int:
    """Returns `number` if that frame was decoded, or else the last decoded one before it, or else the first."""
    earlier = [candidate for candidate in decoded if candidate <= number]
    return max(earlier) if earlier else min(decoded)


@contextmanager
def _opened(video: Video) -> Iterator[tuple[Any, Any]]:
    """Yields the container and its video stream. A ValueError raised inside becomes a UserError that names the file."""
    source = io.BytesIO(video.source) if isinstance(video.source, bytes) else f"file:{video.source}"
    options = {"format_whitelist": _CONTAINERS}
    try:
        with av.open(source, "r", container_options=options, metadata_errors="ignore") as container:
            if not container.streams.video:
                raise ValueError("it has no video stream")
            yield container, container.streams.video[0]
    except (av.FFmpegError, OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise UserError(f"cannot read {name_of(video)} ({reason}); replace the file or remove the row") from None


def _timeline(video: Video) -> _Timeline:
    with _opened(video) as (container, stream):
        packet_stamps = []
        keyframes = []
        for packet in container.demux(stream):
            if packet.size and not packet.is_discard:
                packet_stamps.append(packet.pts)
                if packet.is_keyframe:
                    keyframes.append(packet.pts)
        if not packet_stamps:
            raise ValueError("it has no frames")

        rate = float(stream.guessed_rate or 25)
        stamps = sorted(set(packet_stamps) - {None})
        # AVI numbers its frames in decoding order, so its stamps do not say when they are shown.
        has_stamps = len(stamps) == len(packet_stamps) and container.format.name != "avi"
        if has_stamps:
            times = [float((stamp - stamps[0]) * stream.time_base) for stamp in stamps]
        else:
            times = [number / rate for number in range(len(packet_stamps))]
        # The last frame stays on screen for as long as the average one.
        frame_length = times[-1] / (len(times) - 1) if len(times) > 1 else 1 / rate
        length = times[-1] + frame_length
        start = video.start or 0.0
        if start >= length:
            raise ValueError(f"it ends at {length:.2f} s, before the clip's start")

    end = min(length, video.end or length)
    if not has_stamps:
        return _Timeline(times, stamps=None, keyframes=[], start=start, end=end)
    return _Timeline(times, stamps, sorted(keyframes), start, end)


def _by_seeking(video: Video, timeline: _Timeline, chosen: Sequence[int]) -> dict[int, Image.Image] | None:
    """Decodes each chosen frame from the keyframe before it. Returns None if the file's index does not lead to them."""
    if timeline.stamps is None:
        return None
    frames = {}
    last_stamp = None
    with _opened(video) as (container, stream):
        for number in sorted(set(chosen)):
            stamp = timeline.stamps[number]
            keyframe = _keyframe_before(stamp, timeline)
            try:
                # With no keyframe since the last chosen frame, decoding on from there is quicker than seeking.
                if last_stamp is None or keyframe > last_stamp:
                    container.seek(min(keyframe, stamp), stream=stream)
                    decoding = container.decode(stream)
                frame = _decode_until(stamp, decoding)
            except av.FFmpegError:
                return None
            if frame is None or frame.pts != stamp:
                return None
            frames[number] = _upright(frame)
            last_stamp = stamp
    return frames


def _keyframe_before(stamp: int, timeline: _Timeline) -> int:
    if not timeline.keyframes:
        return stamp
    return timeline.keyframes[_index_at_or_before(stamp, timeline.keyframes)]


def _index_at_or_before(stamp: int, stamps: Sequence[int]) -> int:
    """Returns the index of the last of the sorted `stamps` that is not after `stamp`, or 0 if all are."""
    return max(0, bisect_right(stamps, stamp) - 1)


def _decode_until(stamp: int, decoding: Iterator[Any]) -> Any:
    """Returns the first frame that is not known to come before `stamp`, or None at the end of the stream."""
    for frame in decoding:
        if frame.pts is None or frame.pts >= stamp:
            return frame
    return None


def _in_one_pass(video: Video, timeline: _Timeline, chosen: Sequence[int]) -> dict[int, Image.Image]:
    """Decodes the file from its start. Where a chosen frame is damaged, it returns the one before, by that number."""
    frames = {}
    waiting = sorted(set(chosen))
    last_number = len(timeline.times) - 1
    previous_frame = None
    previous_number = 0
    with _opened(video) as (container, stream):
        for count, frame in enumerate(_decodable(container, stream)):
            if timeline.stamps and frame.pts is not None:
                number = _index_at_or_before(frame.pts, timeline.stamps)
            else:
                number = count
            while waiting and waiting[0] <= number:
                was_skipped = waiting.pop(0) < number
                if was_skipped and previous_frame is not None:
                    frames[min(previous_number, last_number)] = _upright(previous_frame)
                else:
                    frames[min(number, last_number)] = _upright(frame)
            if not waiting:
                return frames
            previous_frame = frame
            previous_number = number

        # The file ended early. Its last frame stands in for the rest, if little is missing.
        reached = timeline.times[previous_number]
        if previous_frame is None or reached < 0.9 * timeline.times[waiting[-1]] - 1:
            raise ValueError(f"it decodes only as far as {reached:.1f} s of {timeline.times[-1]:.1f} s")
        frames[previous_number] = _upright(previous_frame)
    return frames


def _decodable(container: Any, stream: Any) -> Iterator[Any]:
    """Yields the stream's frames, and skips damaged packets."""
    for packet in container.demux(stream):
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            continue


def _upright(frame: Any) -> Image.Image:
    """Returns a frame as an image, turned as the file says that it should be shown."""
    image: Image.Image = frame.to_image()
    if frame.rotation:
        return image.rotate(frame.rotation, expand=True)
    return image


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
