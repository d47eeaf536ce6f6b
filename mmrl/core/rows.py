"""The row format: a mapping from a file becomes a Sample, and back."""

import ast
import io
import json
import math
import reprlib
import tokenize
import warnings
from collections.abc import Callable, Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any

from mmrl.core.errors import UserError
from mmrl.core.sample import IMAGE_MARKER, VIDEO_MARKER, Message, Sample, Video

_TEXT_FIELDS = ("id", "task", "source", "question", "system")
FIELDS = (*_TEXT_FIELDS, "images", "videos", "messages", "choices", "answer", "verifier", "completion", "tools")
# Maps each column name that mmrl knows to its field.
ALIASES = {name: name for name in FIELDS} | {"image": "images", "video": "videos"}
_ROLES = ("system", "user", "assistant")
_NOT_A_LITERAL = (SyntaxError, ValueError, TypeError, OverflowError, RecursionError, MemoryError, tokenize.TokenError)


class AmbiguousNumber(str):
    """A cell such as `1,234` in a file whose semicolons suggest that commas are decimal points."""


def row_to_sample(row: Mapping[str, Any], folder: Path, origin: str = "") -> Sample:
    """Returns a row as a Sample, with media paths counted from `folder`. Raises UserError for a malformed row."""
    cells, extra = _split_columns(row)
    # A field that the row leaves out keeps the Sample's default.
    fields: dict[str, Any] = {}
    for name in _TEXT_FIELDS:
        if not _is_blank(cells.get(name)):
            fields[name] = _text(cells[name], name)

    answer = cells.get("answer")
    if isinstance(answer, AmbiguousNumber):
        raise UserError(
            f"is the comma in {answer} a decimal point? Write it with a point, or set the table recipe's `decimal`"
        )
    if "answer" in cells and not _is_nan(answer):
        fields["answer"] = answer
    if cells.get("completion") is not None:
        fields["completion"] = _completion(cells["completion"])

    verifier = _parse_cell(cells.get("verifier")) or {}
    if not isinstance(verifier, dict):
        raise UserError(f"`verifier` should map the task's options to values, not be {reprlib.repr(verifier)}")
    if _items(cells.get("tools")):
        raise UserError("`tools` is reserved for multi-turn rollouts; remove it")
    return Sample(
        images=[_media_source(item, folder, "images") for item in _items(cells.get("images"))],
        videos=[_video(item, folder) for item in _items(cells.get("videos"))],
        messages=[_message(item) for item in _items(cells.get("messages"))],
        choices=[_text(item, "choices") for item in _items(cells.get("choices"))],
        verifier=verifier,
        extra=extra,
        origin=origin,
        **fields,
    )


def sample_to_row(sample: Sample, store: Callable[[Any], Any]) -> dict[str, Any]:
    """Returns a Sample as a row, without its empty fields. `store` returns what to write for an image or a video."""
    fields = {name: getattr(sample, name) for name in _TEXT_FIELDS}
    fields["images"] = [store(image) for image in sample.images]
    fields["videos"] = [_video_cell(video, store) for video in sample.videos]
    fields["messages"] = [vars(message) for message in sample.messages]
    fields["choices"] = list(sample.choices)
    fields["verifier"] = dict(sample.verifier)
    row = {name: value for name, value in fields.items() if value}
    # A null answer and an empty completion mean something, so they are written.
    if sample.labelled:
        row["answer"] = sample.answer
    if sample.completion is not None:
        row["completion"] = sample.completion
    for name, value in sample.extra.items():
        if name.lower() not in ALIASES:
            row[name] = value
    return row


def _video_cell(video: Video, store: Callable[[Any], Any]) -> Any:
    stored = store(video.source)
    if video.start is None and video.end is None:
        return stored
    cell = dict(stored) if isinstance(stored, dict) else {"path": stored}
    if video.start is not None:
        cell["start"] = video.start
    if video.end is not None:
        cell["end"] = video.end
    return cell


def _split_columns(row: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the cells that mmrl knows, by field, and the others, by column name."""
    cells: dict[str, Any] = {}
    extra = {}
    for name, value in row.items():
        field = ALIASES.get(name.strip().lower())
        if field is None:
            extra[name] = value
        elif _is_blank(cells.get(field)):
            cells[field] = value
        elif not _is_blank(value):
            raise UserError(f"`{field}` is given twice, once as `{name}`; keep one")
    return cells, extra


def _is_nan(value: Any) -> bool:
    """Tells whether this is NaN, which pandas writes for a missing value."""
    return isinstance(value, float) and math.isnan(value)


def _is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return value == ""
    return value is None or _is_nan(value)


def _parse_cell(value: Any) -> Any:
    """Returns the list or dict that a cell's text spells, in JSON or in Python's way. Other cells stay as they are."""
    if not isinstance(value, str) or not value.startswith(("[", "{")):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        return _parse_python_literal(value)


def _parse_python_literal(text: str) -> Any:
    """Returns a list or a dict that is written as pandas writes them, or else the text itself."""
    try:
        with warnings.catch_warnings():
            # Python warns about its own syntax, such as the `\d` of a Windows path, which means nothing in a cell.
            warnings.simplefilter("ignore")
            parsed = ast.literal_eval(text)
            lacks_commas = _has_adjacent_strings(text)
    except _NOT_A_LITERAL:
        return text
    if not isinstance(parsed, list | dict):
        return text
    if lacks_commas:
        raise UserError(
            f"{reprlib.repr(text)} has no commas between its items, as when pandas writes a NumPy array; "
            "add them, or save the table as JSONL or Parquet"
        )
    return parsed


def _has_adjacent_strings(text: str) -> bool:
    """Tells whether the text is like `['a' 'b']`, which Python would silently read as `['ab']`."""
    tokens = tokenize.generate_tokens(io.StringIO(text).readline)
    kinds = [token.type for token in tokens if token.type != tokenize.NL]
    return (tokenize.STRING, tokenize.STRING) in pairwise(kinds)


def _items(value: Any) -> list[Any]:
    """Returns a cell as a list. A single value is a list of one, and a blank cell an empty list."""
    value = _parse_cell(value)
    if isinstance(value, list | tuple):
        return list(value)
    if _is_blank(value):
        return []
    return [value]


def _text(value: Any, key: str) -> str:
    if not isinstance(value, str | int | float):
        raise UserError(f"`{key}` should hold text, not {reprlib.repr(value)}")
    return str(value)


def _completion(value: Any) -> str:
    """Reads a completion that is text, or a list of one turn as in rollouts.jsonl."""
    if isinstance(value, list) and len(value) == 1:
        return _message(value[0]).content
    return _text(value, "completion")


def _media_source(item: Any, folder: Path, key: str) -> Path | bytes:
    """Reads a path, a file's bytes, or a mapping that holds either, as Hugging Face datasets store images."""
    source = item
    if isinstance(item, dict):
        source = item.get("bytes") or item.get("path")
    if isinstance(source, bytes | Path):
        return source
    if not isinstance(source, str) or not source or "\0" in source:
        raise UserError(f"each of `{key}` should be a path, not {reprlib.repr(item)}")
    if "://" in source:
        raise UserError(f"{reprlib.repr(source)} is a URL; download it, and give its path")
    return folder / source.replace("\\", "/")


def _video(item: Any, folder: Path) -> Video:
    span = [item.get("start"), item.get("end")] if isinstance(item, dict) else [None, None]
    try:
        start = _seconds(span[0])
        end = _seconds(span[1])
    except (TypeError, ValueError):
        raise UserError(f"a video's `start` and `end` are seconds, not {span}") from None
    earliest = 0 if start is None else start
    latest = math.inf if end is None else end
    if not 0 <= earliest < latest:
        raise UserError(f"a video's `start` must be 0 or more, and before its `end`, not {span}")
    return Video(_media_source(item, folder, "videos"), start, end)


def _seconds(time: Any) -> float | None:
    if _is_blank(time):
        return None
    return float(time or 0)


def _message(item: Any) -> Message:
    if not isinstance(item, dict) or item.get("role") not in _ROLES or "content" not in item:
        raise UserError(f"each of `messages` needs `content` and a `role` of {_ROLES}, not {reprlib.repr(item)}")
    content = item["content"]
    parts = content if isinstance(content, list) else [content]
    return Message(item["role"], "".join(_message_part(part) for part in parts))


def _message_part(part: Any) -> str:
    """Returns one part of a chat message's content as text, with a marker in place of an image or a video."""
    if not isinstance(part, dict):
        return _text(part, "content")
    if part.get("type") == "image":
        return IMAGE_MARKER
    if part.get("type") == "video":
        return VIDEO_MARKER
    return _text(part.get("text"), "content")
