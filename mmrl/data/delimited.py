"""Reads CSV and TSV as spreadsheets save them. A cell stays text, unless it is a JSON list of texts."""

import csv
import io
import json
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from mmrl.core.errors import UserError
from mmrl.core.rows import AmbiguousNumber

_DELIMITERS = ",;\t|"
_LINES_BEFORE_THE_HEADER = 20
_END_OF_FILE_MARK = "\x1a"  # Some Windows programs end a file with it.
csv.field_size_limit(max(csv.field_size_limit(), 64 << 20))


def read_delimited(text: str, path: Path, columns: Collection[str]) -> Iterator[tuple[int, dict[str, Any], str | None]]:
    """Yields each row's line number, its cells by column, and what is wrong with it, if anything."""
    skipped, delimiter = _find_header(text, path, {column.lower() for column in columns})
    lines = islice(io.StringIO(text), skipped, None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    # A quoted cell can span lines, so this is always the line on which the next row starts.
    line = skipped + 1
    try:
        header = [name.strip() for name in next(reader)]
        _refuse_repeated_columns(header, f"{path}, line {line}")
        line = skipped + reader.line_num + 1
        for raw_cells in reader:
            cells = [cell.strip().strip(_END_OF_FILE_MARK) for cell in raw_cells]
            # Files that were joined repeat their header.
            if any(cells) and cells != header:
                yield line, _cells_by_column(cells, header, delimiter), _width_problem(cells, header, delimiter)
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{path}, line {line}: not valid CSV ({error}); look for an unclosed quote") from None


def _refuse_repeated_columns(header: list[str], place: str) -> None:
    names = [name.lower() for name in header if name]
    for name in names:
        if names.count(name) > 1:
            raise UserError(f"{place}: two columns are called {name!r}; rename one")


def _width_problem(cells: list[str], header: list[str], delimiter: str) -> str | None:
    """Returns a message if the row does not fit the header. Empty cells and names at the end of a line do not count."""
    required = len(header)
    while required > 0 and not header[required - 1]:
        required -= 1
    has_surplus = any(cells[len(header) :])
    if has_surplus or len(cells) < required:
        return f"{len(cells)} cells for {len(header)} columns; quote cells that hold {delimiter!r}"
    return None


def _cells_by_column(cells: list[str], header: list[str], delimiter: str) -> dict[str, Any]:
    return {name: _cell_value(cell, delimiter) for name, cell in zip(header, cells, strict=False) if name}


def _cell_value(cell: str, delimiter: str) -> Any:
    if cell.startswith('["'):
        with suppress(ValueError, RecursionError):
            return json.loads(cell)
    # Spreadsheets separate cells with semicolons where the comma is the decimal point.
    if delimiter == ";" and _is_number_with_comma(cell):
        return AmbiguousNumber(cell)
    return cell


def _is_number_with_comma(cell: str) -> bool:
    whole, comma, decimals = cell.rstrip("% ").lstrip("-").partition(",")
    return bool(comma) and whole.replace(".", "").isdecimal() and decimals.isdecimal()


def _find_header(text: str, path: Path, columns: set[str]) -> tuple[int, str]:
    """Returns the number of lines before the header, and the delimiter.

    The header is the first line that names the most of `columns` or, without `columns`, that has the most names.
    """
    best = None
    most_names = 0
    for number, line in enumerate(islice(io.StringIO(text), _LINES_BEFORE_THE_HEADER)):
        for delimiter in _DELIMITERS:
            reader = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
            names = {cell.strip().lower() for cell in next(reader, [])} - {""}
            if columns:
                names &= columns
            if len(names) > most_names:
                best = (number, delimiter)
                most_names = len(names)
    if best is None:
        raise UserError(f"{path} has no header line that names any of the columns {', '.join(sorted(columns))}")
    return best
