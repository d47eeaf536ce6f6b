"""The row format: a mapping from a file becomes a Sample, and back."""

import json
import math
import reprlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from mmrl.core.errors import UserError
from mmrl.core.sample import IMAGE_MARKER, VIDEO_MARKER, Message, Sample, Video

_TEXTS = "id", "task", "source", "question", "system"
FIELDS = *_TEXTS, "images", "videos", "messages", "choices", "answer", "verifier", "completion", "tools"
ALIASES = {name: name for name in FIELDS} | {"image": "images", "video": "videos"}
_ROLES = "system", "user", "assistant"


class AmbiguousNumber(str):
    """A cell such as `1,234` in a file whose semicolons suggest that commas are decimal points."""


def row_to_sample(row: Mapping[str, Any], folder: Path, origin: str = "") -> Sample:
    """Media paths count from `folder`."""
    known: dict[str, Any] = {}
    extra = {}
    for name, value in row.items():
        field = ALIASES.get(name.strip().lower())
        if field is None:
            extra[name] = value
        elif field in known and not _is_blank(known[field]) and not _is_blank(value):
            raise UserError(f"`{field}` is given twice, once as `{name}`; keep one")
        elif _is_blank(known.get(field)):
            known[field] = value
    fields: dict[str, Any] = {key: _text(known[key], key) for key in _TEXTS if not _is_blank(known.get(key))}
    if isinstance(answer := known.get("answer"), AmbiguousNumber):
        raise UserError(
            f"is the comma in {answer} a decimal point? Write it with a point, or set the table recipe's `decimal`"
        )
    if "answer" in known and not (isinstance(answer, float) and math.isnan(answer)):
        fields["answer"] = answer
    if known.get("completion") is not None:
        fields["completion"] = _completion(known["completion"])
    if not isinstance(verifier := _decoded(known.get("verifier")) or {}, dict):
        raise UserError(f"`verifier` should map the task's options to values, not be {reprlib.repr(verifier)}")
    if _items(known.get("tools")):
        raise UserError("`tools` is reserved for multi-turn rollouts; remove it")
    return Sample(
        images=[_media_source(item, folder, "images") for item in _items(known.get("images"))],
        videos=[_video(item, folder) for item in _items(known.get("videos"))],
        messages=[_message(item) for item in _items(known.get("messages"))],
        choices=[_text(item, "choices") for item in _items(known.get("choices"))],
        verifier=verifier,
        extra=extra,
        origin=origin,
        **fields,
    )


def sample_to_row(sample: Sample, store: Callable[[Any], Any]) -> dict[str, Any]:
    """`store` gives what to write for an image, or for a video's file."""

    def video(video: Video) -> Any:
        stored = store(video.source)
        span = {key: time for key, time in [("start", video.start), ("end", video.end)] if time is not None}
        return (stored if isinstance(stored, dict) else {"path": stored}) | span if span else stored

    row = {key: getattr(sample, key) for key in _TEXTS} | {
        "images": list(map(store, sample.images)),
        "videos": list(map(video, sample.videos)),
        "messages": list(map(vars, sample.messages)),
        "choices": list(sample.choices),
        "verifier": dict(sample.verifier),
    }
    row = {key: value for key, value in row.items() if value}
    row |= {"answer": sample.answer} if sample.labelled else {}
    row |= {} if sample.completion is None else {"completion": sample.completion}
    return row | {key: value for key, value in sample.extra.items() if key.lower() not in ALIASES}


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value) or (isinstance(value, float) and math.isnan(value))


def _decoded(value: Any) -> Any:
    """A spreadsheet's cell holds a list as JSON or, after pandas, with single quotes."""
    if isinstance(value, str) and value.startswith(("[", "{")):
        for text in value, value.replace("'", '"'):
            with suppress(ValueError, RecursionError):
                return json.loads(text)
    return value


def _items(value: Any) -> list[Any]:
    value = _decoded(value)
    return list(value) if isinstance(value, list | tuple) else [] if _is_blank(value) else [value]


def _text(value: Any, key: str) -> str:
    if not isinstance(value, str | int | float):
        raise UserError(f"`{key}` should hold text, not {reprlib.repr(value)}")
    return str(value)


def _completion(value: Any) -> str:
    """Text, or a list of turns as in rollouts.jsonl."""
    if isinstance(value, list) and len(value) == 1:
        return _message(value[0]).content
    return _text(value, "completion")


def _media_source(item: Any, folder: Path, key: str) -> Path | bytes:
    source = (item.get("bytes") or item.get("path")) if isinstance(item, dict) else item
    if isinstance(source, bytes | Path):
        return source
    if not isinstance(source, str) or not source or "\0" in source:
        raise UserError(f"each of `{key}` should be a path, not {reprlib.repr(item)}")
    if "://" in source:
        raise UserError(f"{reprlib.repr(source)} is a URL; download it, and give its path")
    return folder / source.replace("\\", "/")


def _video(item: Any, folder: Path) -> Video:
    given = [item.get(key) if isinstance(item, dict) else None for key in ("start", "end")]
    try:
        start, end = (None if _is_blank(time) else float(time or 0) for time in given)
    except (TypeError, ValueError):
        raise UserError(f"a video's `start` and `end` are seconds, not {given}") from None
    if not 0 <= (start or 0) < (math.inf if end is None else end):
        raise UserError(f"a video's `start` must be 0 or more, and before its `end`, not {given}")
    return Video(_media_source(item, folder, "videos"), start, end)


def _message(item: Any) -> Message:
    if not isinstance(item, dict) or item.get("role") not in _ROLES or "content" not in item:
        raise UserError(f"each of `messages` needs `content` and a `role` of {_ROLES}, not {reprlib.repr(item)}")
    parts = item["content"] if isinstance(item["content"], list) else [item["content"]]
    return Message(item["role"], "".join(map(_message_part, parts)))


def _message_part(part: Any) -> str:
    if not isinstance(part, dict):
        return _text(part, "content")
    marker = {"image": IMAGE_MARKER, "video": VIDEO_MARKER}.get(str(part.get("type")))
    return marker or _text(part.get("text"), "content")
