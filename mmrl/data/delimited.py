"""CSV and TSV as spreadsheets save them. A cell stays text, unless it is a JSON list of texts."""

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
csv.field_size_limit(max(csv.field_size_limit(), 64 << 20))


def read_delimited(text: str, path: Path, columns: Collection[str]) -> Iterator[tuple[int, dict[str, Any], str | None]]:
    """Each row's line, its cells, and what is wrong with it."""
    start, delimiter = _find_header(text, path, {column.lower() for column in columns})
    reader = csv.reader(islice(io.StringIO(text), start, None), delimiter=delimiter, skipinitialspace=True, strict=True)
    line = start + 1
    try:
        header = [name.strip() for name in next(reader)]
        named = [name.lower() for name in header if name]
        if repeated := [name for name in named if named.count(name) > 1]:
            raise UserError(f"{path}, line {line}: two columns are called {repeated[0]!r}; rename one")
        line = start + reader.line_num + 1
        for cells in reader:
            cells = [cell.strip().strip("\x1a") for cell in cells]
            if any(cells) and cells != header:
                problem = None
                if any(cells[len(header) :]) or len(cells) < len("\n".join(header).rstrip().split("\n")):
                    problem = f"{len(cells)} cells for {len(header)} columns; quote cells that hold {delimiter!r}"
                marked = [_typed(cell, delimiter) for cell in cells]
                yield line, {name: cell for name, cell in zip(header, marked, strict=False) if name}, problem
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{path}, line {line}: not valid CSV ({error}); look for an unclosed quote") from None


def _typed(cell: str, delimiter: str) -> Any:
    if cell.startswith('["'):
        with suppress(ValueError, RecursionError):
            return json.loads(cell)
    return AmbiguousNumber(cell) if delimiter == ";" and _has_comma(cell) else cell


def _has_comma(cell: str) -> bool:
    whole, comma, decimals = cell.rstrip("% ").lstrip("-").partition(",")
    return bool(comma) and whole.replace(".", "").isdecimal() and decimals.isdecimal()


def _find_header(text: str, path: Path, columns: set[str]) -> tuple[int, str]:
    best, found = (0, 0), None
    for number, line in enumerate(islice(io.StringIO(text), _LINES_BEFORE_THE_HEADER)):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            names = {cell.strip().lower() for cell in cells} - {""}
            if (fit := (len(names & columns), 0) if columns else (0, len(names))) > best:
                best, found = fit, (number, delimiter)
    if found is None:
        raise UserError(f"{path} has no header line that names any of the columns {', '.join(sorted(columns))}")
    return found
