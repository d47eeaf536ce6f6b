"""Reads the rows of a JSONL, JSON, Parquet, CSV or TSV file, one at a time."""

import codecs
import io
import json
import os
from array import array
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from mmrl.core.errors import UserError, suggestion
from mmrl.data.delimited import read_delimited

LARGEST_ROW = 64 << 20  # bytes of text
DEEPEST_ROW = 64


class Row(Mapping[str, Any]):
    """A file's row. Column names ignore case. Looking into a row that could not be read raises UserError."""

    def __init__(self, cells: Any, place: str, problem: str | None = None) -> None:
        self.place = place  # file and line
        self._cells, self._problem = cells, problem
        if not problem and not isinstance(cells, dict):
            self._problem = f'a row is an object such as {{"question": ..., "answer": ...}}, not {type(cells).__name__}'

    def __getitem__(self, column: str) -> Any:
        if column in self._readable():
            return self._cells[column]
        for name, value in self._cells.items():
            if name.strip().lower() == column.strip().lower():
                return value
        raise KeyError(column)

    def __iter__(self) -> Iterator[str]:
        return iter(self._readable())

    def __len__(self) -> int:
        return len(self._readable())

    def require(self, column: str) -> Any:
        try:
            return self[column]
        except KeyError:
            raise UserError(f"there is no column {column!r}; {suggestion(column, self)}") from None

    def _readable(self) -> dict[str, Any]:
        if self._problem:
            raise UserError(self._problem)
        cells: dict[str, Any] = self._cells
        return cells


def read_rows(path: Path, columns: Collection[str] = ()) -> Iterator[Row]:
    """Each row of a file, chosen by its suffix. In a CSV file, the header is the line that names most of `columns`."""
    match path.suffix.lower():
        case ".jsonl" | ".ndjson":
            lines = JsonLines(path)
            return (lines[number] for number in range(len(lines)))
        case ".json":
            return _read_json(path)
        case ".parquet":
            return _read_parquet(path)
        case ".csv" | ".tsv" | ".txt":
            found = read_delimited(read_text(path), path, columns)
            return (Row(cells, f"{path}, line {line}", problem) for line, cells, problem in found)
    raise UserError(f"{path}: rows come in .jsonl, .json, .parquet, .csv or .tsv files; a folder needs a recipe")


def read_text(path: Path) -> str:
    """UTF-8 or UTF-16, with or without a byte order mark, and with any line endings."""
    with _open(path) as file:
        content = file.read()
    try:
        return content.decode(json.detect_encoding(content)).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: this is not UTF-8 or UTF-16 text; save the file as UTF-8") from None


class JsonLines:
    """Keeps only where each line starts, and parses a line when it is asked for."""

    def __init__(self, path: Path) -> None:
        self._path, self._starts, self._numbers = path, array("q"), array("q")
        with _open(path) as file:
            head = file.read(4096)
            self._stamp = _stamp(path)
            self._recoded = None
            if not json.detect_encoding(head).startswith("utf-8") or (b"\r" in head and b"\n" not in head):
                self._recoded = read_text(path).encode()
        with self._content() as content:
            start = content.seek(len(codecs.BOM_UTF8) * (content.read(3) == codecs.BOM_UTF8))
            for number, line in enumerate(content, start=1):
                if line.strip(b" \t\r\n\x1a"):
                    self._starts.append(start)
                    self._numbers.append(number)
                start += len(line)

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: int) -> Row:
        if _stamp(self._path) != self._stamp:
            raise UserError(f"{self._path} changed while it was being read; run the command again")
        with self._content() as content:
            content.seek(self._starts[index])
            line = content.readline(LARGEST_ROW + 1)
        place = f"{self._path}, line {self._numbers[index]}"
        if len(line) > LARGEST_ROW:
            return Row(None, place, f"the row is over {LARGEST_ROW >> 20} MB; keep media in files of their own")
        try:
            return _json_row(json.loads(line.decode()), place)
        except (ValueError, RecursionError) as error:
            return Row(None, place, _json_problem(error))

    def _content(self) -> BinaryIO:
        return _open(self._path) if self._recoded is None else io.BytesIO(self._recoded)


def parse_json(text: str, place: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        line = f", line {error.lineno}" if isinstance(error, json.JSONDecodeError) else ""
        raise UserError(f"{place}{line}: {_json_problem(error)}") from None


def _json_problem(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        advice = "; a file with one object to a line should end in .jsonl" if error.msg == "Extra data" else ""
        advice = "; a file that holds one list of rows should end in .json" if error.doc.strip() == "[" else advice
        return f"not valid JSON ({error.msg}, at column {error.colno}){advice}"
    if isinstance(error, UnicodeDecodeError):
        return "this is not UTF-8 or UTF-16 text; save the file as UTF-8"
    return f"the row is nested more than {DEEPEST_ROW} deep" if isinstance(error, RecursionError) else str(error)


def _json_row(cells: Any, place: str) -> Row:
    level = [cells]
    for _ in range(DEEPEST_ROW + 1):
        inside = (each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list))
        if not (level := [item for items in inside for item in items]):
            return Row(cells, place)
    return Row(None, place, _json_problem(RecursionError()))


def _read_json(path: Path) -> Iterator[Row]:
    rows = parse_json(read_text(path), str(path))
    for number, cells in enumerate(rows if isinstance(rows, list) else [rows], start=1):
        yield _json_row(cells, f"{path}, row {number}")


def _read_parquet(path: Path) -> Iterator[Row]:
    import pyarrow.parquet

    try:
        # A small buffer streams each column's pages, where the default would load a whole row group.
        with _open(path) as file, pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False) as table:
            encoded = {column.name for column in table.schema if column.logical_type.type == "JSON"}
            rows = (row for batch in table.iter_batches(batch_size=32, use_threads=False) for row in batch.to_pylist())
            for number, cells in enumerate(rows, start=1):
                place = f"{path}, row {number}"
                yield Row(_parquet_cells(cells, encoded, place), place)
    except pyarrow.ArrowException as error:
        raise UserError(f"{path} is not a readable Parquet file ({error})") from None


def _parquet_cells(cells: dict[str, Any], encoded: set[str], place: str) -> dict[str, Any]:
    """Parquet gives every row every field, so a null in a struct or in a JSON column means that it is absent."""

    def present(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: present(item) for key, item in value.items() if item is not None}
        return list(map(present, value)) if isinstance(value, list) else value

    plain = {name: present(value) for name, value in cells.items() if name not in encoded}
    return plain | {name: parse_json(cells[name], place) for name in encoded if cells.get(name) is not None}


def _open(path: Path) -> BinaryIO:
    try:
        return path.open("rb")
    except OSError as error:
        missing = isinstance(error, FileNotFoundError)
        raise UserError(f"there is no file {path}" if missing else f"cannot read {path} ({error.strerror})") from None


def _stamp(path: Path) -> tuple[int, int] | None:
    found = os.stat(path) if path.exists() else None
    return found and (found.st_size, found.st_mtime_ns)
