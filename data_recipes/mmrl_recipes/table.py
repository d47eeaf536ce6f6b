"""Any CSV, TSV, JSON, JSONL or Parquet file, or any Hugging Face data set, through a mapping of its columns."""

import re
from collections.abc import Iterator
from pathlib import Path
from string import ascii_uppercase
from typing import Any, Literal, get_args

from mmrl import Row, Sample, UserError
from mmrl_recipes._records import convert_files, convert_rows

Field = Literal[
    "id",
    "task",
    "source",
    "question",
    "system",
    "messages",
    "images",
    "image",
    "videos",
    "video",
    "choices",
    "answer",
    "completion",
    "verifier",
    "group",
]


def table(
    path: Path | None = None,
    dataset: str | None = None,
    subset: str | None = None,
    split: str = "train",
    columns: dict[Field, str | list[str]] | None = None,
    media: Path | None = None,
    task: str | None = None,
    question: str | None = None,
    answer_index: Literal[0, 1] | None = None,
    decimal: Literal[".", ","] | None = None,
) -> Iterator[Sample | UserError]:
    """`columns` gives the column behind each field, or several for a list such as `choices`.

    `question` is one for all rows. `answer_index` says that answers number the choices, from 0 or from 1.
    """
    mapping = columns or {}
    needed = [name for each in mapping.values() for name in ([each] if isinstance(each, str) else each)]
    used = (
        {name.lower() for name in needed}
        | {*mapping}
        | {f"{field}s" for field in mapping}
        | {field[:-1] for field in mapping}
    )

    def convert(row: Row) -> dict[str, Any]:
        fields = {name: value for name, value in row.items() if name.strip().lower() not in used}
        fields = {name.lower() if name.lower() in get_args(Field) else name: value for name, value in fields.items()}
        for field, source in mapping.items():
            cells = row.require(source) if isinstance(source, str) else [row.require(name) for name in source]
            fields[field] = cells if isinstance(source, str) else _filled(cells)
        fields |= {name: value for name, value in [("task", task), ("question", question)] if value}
        if "answer" in fields:
            fields["answer"] = _answer(fields["answer"], answer_index, decimal)
        return fields

    if (path is None) == (dataset is None):
        raise UserError("give either `path` or `dataset`")
    if path and (subset or split != "train"):
        raise UserError("`subset` and `split` are for a `dataset`; with `path`, name that split's files")
    if path:
        yield from convert_files(path, media, convert, [*needed, *get_args(Field)])
    else:
        yield from convert_rows(_hub_rows(str(dataset), subset, split), media or Path.cwd(), convert)


def _filled(cells: list[Any]) -> list[Any]:
    filled = [cell for cell in cells if cell not in (None, "")]
    if filled != cells[: len(filled)]:
        raise UserError("an empty cell comes before a filled one, which would shift the letters; fill or move it")
    return filled


def _answer(cell: Any, first: int | None, decimal: str | None) -> Any:
    if first is not None:
        if not 0 <= (index := int(cell) - first) < len(ascii_uppercase):
            raise UserError(f"the answer {cell} is not the number of a choice, counted from {first}")
        return ascii_uppercase[index]
    if decimal and isinstance(cell, str) and re.fullmatch(r"-?[\d.,]+%?", cell):
        return (
            cell.replace(".", "").replace(",", ".")
            if decimal == "," and re.search(r",|^-?[1-9]\d{0,2}(\.\d{3})+%?$", cell)
            else "".join(cell)
        )
    return cell


def _hub_rows(name: str, subset: str | None, split: str) -> Iterator[Row]:
    try:
        import datasets
        from datasets import load_dataset  # which a mere folder called `datasets` lacks
    except ImportError:
        raise UserError("`dataset` needs the datasets package: pip install datasets") from None
    saved = Path(name, "state.json").is_file() or Path(name, "dataset_dict.json").is_file()
    data = datasets.load_from_disk(name) if saved else load_dataset(name, subset, split=split)
    if isinstance(data, dict) and split not in data:
        raise UserError(f"{name} has no split {split!r}; choose from {', '.join(data)}")
    data = data[split] if isinstance(data, dict) else data
    classes = {column: kind.names for column, kind in data.features.items() if isinstance(kind, datasets.ClassLabel)}
    # As Arrow, media comes as bytes or a path, and is not decoded.
    rows = (row for batch in data.with_format("arrow").iter(32) for row in batch.to_pylist())
    for number, cells in enumerate(rows, start=1):
        named = {
            column: names[cells[column]] if cells[column] in range(len(names)) else None
            for column, names in classes.items()
        }
        yield Row(cells | named, f"{name}, row {number}")
