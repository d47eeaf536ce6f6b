"""Reads a video as a config says that the model should see it."""

from mmrl.config.schema import Config
from mmrl.core.sample import Video
from mmrl.core.video import Clip, decode_clip
from mmrl.core.video_workers import in_a_worker


def read_clip(video: Video, config: Config) -> Clip:
    """Decodes a video in a worker process. Raises UserError if it cannot be read in time."""
    return in_a_worker(decode_clip, video, config.data.decode_timeout, config.model.video, config.data.video_decoder)
