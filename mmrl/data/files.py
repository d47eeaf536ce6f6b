"""Reads the rows of a JSONL, JSON, Parquet, CSV or TSV file, one at a time."""

import codecs
import io
import json
from array import array
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from mmrl.core.errors import UserError, suggestion
from mmrl.data.delimited import read_delimited

LARGEST_ROW = 64 << 20  # bytes of text
DEEPEST_ROW = 64  # levels of lists and objects
_NOT_UNICODE = "this is not UTF-8 or UTF-16 text; save the file as UTF-8"
_TOO_DEEP = f"the row is nested more than {DEEPEST_ROW} deep"


class Row(Mapping[str, Any]):
    """A file's row. Column names ignore case. Looking into a row that could not be read raises UserError."""

    def __init__(self, cells: Any, place: str, problem: str | None = None) -> None:
        self.place = place  # file and line
        self._cells = cells
        self._problem = problem
        if not problem and not isinstance(cells, dict):
            self._problem = f'a row is an object such as {{"question": ..., "answer": ...}}, not {type(cells).__name__}'

    def __getitem__(self, column: str) -> Any:
        cells = self._readable_cells()
        if column in cells:
            return cells[column]
        for name, value in cells.items():
            if name.strip().lower() == column.strip().lower():
                return value
        raise KeyError(column)

    def __iter__(self) -> Iterator[str]:
        return iter(self._readable_cells())

    def __len__(self) -> int:
        return len(self._readable_cells())

    def require(self, column: str) -> Any:
        """Returns a column's cell. Raises UserError, naming the closest column, if there is no such column."""
        try:
            return self[column]
        except KeyError:
            raise UserError(f"there is no column {column!r}; {suggestion(column, self)}") from None

    def _readable_cells(self) -> dict[str, Any]:
        if self._problem:
            raise UserError(self._problem)
        cells: dict[str, Any] = self._cells
        return cells


def read_rows(path: Path, columns: Collection[str] = ()) -> Iterator[Row]:
    """Returns an iterator over a file's rows. The file's suffix gives its format.

    In a CSV file, the header is the line that names the most of `columns`.
    """
    match path.suffix.lower():
        case ".jsonl" | ".ndjson":
            lines = JsonLines(path)
            return (lines[number] for number in range(len(lines)))
        case ".json":
            return _read_json(path)
        case ".parquet":
            return _read_parquet(path)
        case ".csv" | ".tsv" | ".txt":
            records = read_delimited(read_text(path), path, columns)
            return (Row(cells, f"{path}, line {line}", problem) for line, cells, problem in records)
    raise UserError(f"{path}: rows come in .jsonl, .json, .parquet, .csv or .tsv files; a folder needs a recipe")


def read_text(path: Path) -> str:
    """Returns a UTF-8 or UTF-16 file's text, without a byte order mark and with Unix line endings."""
    with _open(path) as file:
        content = file.read()
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: {_NOT_UNICODE}") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


class JsonLines:
    """The rows of a JSONL file. It keeps only where each line starts, and parses a line when it is asked for."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offsets = array("q")
        self._line_numbers = array("q")
        with _open(path) as file:
            head = file.read(4096)
        self._stamp = _stamp(path)
        # A file that cannot be split at newline bytes is converted, and is then held in memory.
        is_utf8 = json.detect_encoding(head).startswith("utf-8")
        ends_lines_with_cr = b"\r" in head and b"\n" not in head
        self._converted = None
        if not is_utf8 or ends_lines_with_cr:
            self._converted = read_text(path).encode()
        self._index_lines()

    def __len__(self) -> int:
        return len(self._offsets)

    def __getitem__(self, index: int) -> Row:
        if _stamp(self._path) != self._stamp:
            raise UserError(f"{self._path} changed while it was being read; run the command again")
        with self._content() as content:
            content.seek(self._offsets[index])
            line = content.readline(LARGEST_ROW + 1)
        place = f"{self._path}, line {self._line_numbers[index]}"
        if len(line) > LARGEST_ROW:
            return Row(None, place, f"the row is over {LARGEST_ROW >> 20} MB; keep media in files of their own")
        try:
            return _json_row(json.loads(line.decode()), place)
        except (ValueError, RecursionError) as error:
            return Row(None, place, _json_problem(error))

    def _index_lines(self) -> None:
        """Records the offset and the number of each line that is not blank."""
        with self._content() as content:
            has_byte_order_mark = content.read(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8
            offset = len(codecs.BOM_UTF8) if has_byte_order_mark else 0
            content.seek(offset)
            for number, line in enumerate(content, start=1):
                if line.strip(b" \t\r\n\x1a"):
                    self._offsets.append(offset)
                    self._line_numbers.append(number)
                offset += len(line)

    def _content(self) -> BinaryIO:
        if self._converted is None:
            return _open(self._path)
        return io.BytesIO(self._converted)


def parse_json(text: str, place: str) -> Any:
    """Returns the text's value. Raises UserError, starting with `place`, if it is not valid JSON."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        if isinstance(error, json.JSONDecodeError):
            place = f"{place}, line {error.lineno}"
        raise UserError(f"{place}: {_json_problem(error)}") from None


def _json_problem(error: Exception) -> str:
    """Returns what to tell the user about an error from decoding JSON."""
    if isinstance(error, json.JSONDecodeError):
        problem = f"not valid JSON ({error.msg}, at column {error.colno})"
        if error.doc.strip() == "[":
            return f"{problem}; a file that holds one list of rows should end in .json"
        if error.msg == "Extra data":
            return f"{problem}; a file with one object to a line should end in .jsonl"
        return problem
    if isinstance(error, UnicodeDecodeError):
        return _NOT_UNICODE
    if isinstance(error, RecursionError):
        return _TOO_DEEP
    return str(error)


def _json_row(cells: Any, place: str) -> Row:
    if _is_too_deep(cells):
        return Row(None, place, _TOO_DEEP)
    return Row(cells, place)


def _is_too_deep(cells: Any) -> bool:
    """Tells whether a value is nested more than `DEEPEST_ROW` deep. It goes level by level, so it cannot overflow."""
    level = [cells]
    for _ in range(DEEPEST_ROW + 1):
        next_level: list[Any] = []
        for value in level:
            if isinstance(value, dict):
                next_level.extend(value.values())
            elif isinstance(value, list):
                next_level.extend(value)
        if not next_level:
            return False
        level = next_level
    return True


def _read_json(path: Path) -> Iterator[Row]:
    rows = parse_json(read_text(path), str(path))
    if not isinstance(rows, list):
        rows = [rows]
    for number, cells in enumerate(rows, start=1):
        yield _json_row(cells, f"{path}, row {number}")


def _read_parquet(path: Path) -> Iterator[Row]:
    import pyarrow.parquet

    try:
        # A small buffer streams each column's pages, where the default would load a whole row group.
        with _open(path) as file, pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False) as table:
            json_columns = {column.name for column in table.schema if column.logical_type.type == "JSON"}
            number = 0
            for batch in table.iter_batches(batch_size=32, use_threads=False):
                for cells in batch.to_pylist():
                    number += 1
                    place = f"{path}, row {number}"
                    yield Row(_parquet_cells(cells, json_columns, place), place)
    except pyarrow.ArrowException as error:
        raise UserError(f"{path} is not a readable Parquet file ({error})") from None


def _parquet_cells(cells: dict[str, Any], json_columns: set[str], place: str) -> dict[str, Any]:
    """Returns a Parquet row as its JSON form would be.

    Parquet gives every row every field, so a null in a struct or in a JSON column means that the field is absent.
    """
    row = {name: _without_null_fields(value) for name, value in cells.items() if name not in json_columns}
    for name in json_columns:
        if cells.get(name) is not None:
            row[name] = parse_json(cells[name], place)
    return row


def _without_null_fields(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_null_fields(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_null_fields(item) for item in value]
    return value


def _open(path: Path) -> BinaryIO:
    try:
        return path.open("rb")
    except FileNotFoundError:
        raise UserError(f"there is no file {path}") from None
    except OSError as error:
        raise UserError(f"cannot read {path} ({error.strerror})") from None


def _stamp(path: Path) -> tuple[int, int] | None:
    """Returns the file's size and time, which change when it is written, or None if it is gone."""
    if not path.exists():
        return None
    status = path.stat()
    return status.st_size, status.st_mtime_ns
