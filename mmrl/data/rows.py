"""The row format: a mapping from a file becomes a Sample."""

import math
import reprlib
from pathlib import Path
from typing import Any

from mmrl.errors import UserError
from mmrl.sample import IMAGE_MARKER, VIDEO_MARKER, Message, Sample, Video

_ROLES = "system", "user", "assistant"


def row_to_sample(row: Any, folder: Path) -> Sample:
    """Media paths count from `folder`."""
    if not isinstance(row, dict):
        raise UserError(f'a row is an object such as {{"question": ..., "answer": ...}}, not {reprlib.repr(row)}')
    rest = dict(row)
    fields: dict[str, Any] = {"answer": rest.pop("answer")} if "answer" in rest else {}
    for key in ("id", "task", "source", "question", "system"):
        if not _is_blank(value := rest.pop(key, None)):
            fields[key] = _text(value, key)
    if (completion := rest.pop("completion", None)) is not None:
        fields["completion"] = _text(completion, "completion")
    if not isinstance(verifier := rest.pop("verifier", None) or {}, dict):
        raise UserError(f"`verifier` should map the task's options to values, not be {reprlib.repr(verifier)}")
    if rest.pop("tools", None):
        raise UserError("`tools` is reserved for multi-turn rollouts; remove it")
    return Sample(
        images=[_media_source(item, folder, "images") for item in _items(rest.pop("images", None))],
        videos=[_video(item, folder) for item in _items(rest.pop("videos", None))],
        messages=[_message(item) for item in _items(rest.pop("messages", None))],
        choices=[_text(item, "choices") for item in _items(rest.pop("choices", None))],
        verifier=verifier,
        extra=rest,
        **fields,
    )


def _is_blank(value: Any) -> bool:
    return value is None or value == "" or (isinstance(value, float) and math.isnan(value))


def _items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if _is_blank(value) else [value]


def _text(value: Any, key: str) -> str:
    if not isinstance(value, str | int | float):
        raise UserError(f"`{key}` should hold text, not {reprlib.repr(value)}")
    return str(value)


def _media_source(item: Any, folder: Path, key: str) -> Path | bytes:
    source = (item.get("bytes") or item.get("path")) if isinstance(item, dict) else item
    if isinstance(source, bytes):
        return source
    if not isinstance(source, str) or not source:
        raise UserError(f"each of `{key}` should be a path, not {reprlib.repr(item)}")
    return folder / source


def _video(item: Any, folder: Path) -> Video:
    start, end = (item.get("start"), item.get("end")) if isinstance(item, dict) else (None, None)
    if not all(time is None or (isinstance(time, int | float) and time >= 0) for time in (start, end)):
        raise UserError(f"a video's `start` and `end` are seconds, not {start!r} and {end!r}")
    if end is not None and end <= (start or 0):
        raise UserError(f"a video's `end` ({end}) must come after its `start` ({start or 0})")
    return Video(_media_source(item, folder, "videos"), start, end)


def _message(item: Any) -> Message:
    if not isinstance(item, dict) or item.get("role") not in _ROLES or "content" not in item:
        raise UserError(f"each of `messages` needs `content` and a `role` of {_ROLES}, not {reprlib.repr(item)}")
    return Message(item["role"], "".join(_message_part(part) for part in _items(item["content"])))


def _message_part(part: Any) -> str:
    if not isinstance(part, dict):
        return _text(part, "content")
    marker = {"image": IMAGE_MARKER, "video": VIDEO_MARKER}.get(str(part.get("type")))
    return marker or _text(part.get("text"), "content")
