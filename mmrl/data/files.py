"""Reads the rows of a JSONL, JSON or Parquet file."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mmrl.errors import UserError


def read_rows(path: Path) -> Iterator[tuple[str, Any]]:
    """Each row, with its place in the file."""
    if not path.is_file():
        raise UserError(f"there is no file {path}")
    match path.suffix.lower():
        case ".jsonl":
            for number, line in enumerate(_text(path).split("\n"), start=1):
                if line.strip():
                    yield f"line {number}", _parse(line, path, number)
        case ".json":
            rows = _parse(_text(path), path, 1)
            yield from _numbered(rows if isinstance(rows, list) else [rows])
        case ".parquet":
            import pyarrow.parquet

            yield from _numbered(pyarrow.parquet.read_table(path).to_pylist())
        case _:
            raise UserError(f"{path}: rows come in .jsonl, .json or .parquet files")


def _numbered(rows: list[Any]) -> Iterator[tuple[str, Any]]:
    return ((f"row {number}", row) for number, row in enumerate(rows, start=1))


def _text(path: Path) -> str:
    content = path.read_bytes()
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 or UTF-16 text; save it as UTF-8") from None


def _parse(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise UserError(f"{path}, line {line}: not valid JSON ({error.msg}, at column {error.colno})") from None
