"""Any file of rows, or any Hugging Face data set, through a mapping of its columns."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path
from string import ascii_uppercase
from typing import Any, Literal, get_args

from mmrl import Row, Sample, UserError
from mmrl_recipes._box_formats import BoxFormat
from mmrl_recipes._box_labels import with_pixel_boxes
from mmrl_recipes._paths import takes_text_paths
from mmrl_recipes._records import Field, convert_files, convert_rows
from mmrl_recipes._spans import with_clipped_spans

_BOX_TASKS = ("", "grounding", "detection", "gui_action")  # A row without a task gets its source's.


@takes_text_paths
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
    box_format: BoxFormat | None = None,
) -> Iterator[Sample | UserError]:
    """Yields a sample for each row of the file at `path`, or of the Hugging Face `dataset`.

    `columns` gives the column behind each field, or several for a list such as `choices`. `question` is one for all
    rows. `answer_index` says that answers number the choices, from 0 or from 1. `decimal` is the answers' decimal mark.
    `box_format` says how the answers' boxes are written.
    """
    if (path is None) == (dataset is None):
        raise UserError("give either `path` or `dataset`")
    if path and (subset or split != "train"):
        raise UserError("`subset` and `split` are for a `dataset`; with `path`, name that split's files")
    mapping = columns or {}
    mapped_columns = []
    for source in mapping.values():
        mapped_columns += [source] if isinstance(source, str) else source
    # The other columns are passed on, unless a mapped field takes their name: `images` also replaces `image`.
    replaced = {name.lower() for name in mapped_columns}
    for field in mapping:
        replaced |= {field, f"{field}s", field[:-1]}

    def convert(row: Row, folder: Path) -> list[Sample]:
        fields = {}
        for name, cell in row.items():
            if name.strip().lower() not in replaced:
                is_field = name.lower() in get_args(Field)
                fields[name.lower() if is_field else name] = cell
        for field, source in mapping.items():
            if isinstance(source, str):
                fields[field] = row.require(source)
            else:
                fields[field] = _filled_cells([row.require(name) for name in source])
        if task:
            fields["task"] = task
        if question:
            fields["question"] = question
        if "answer" in fields:
            if answer_index is not None:
                fields["answer"] = _choice_letter(fields["answer"], answer_index)
            elif decimal:
                fields["answer"] = _with_decimal_point(fields["answer"], decimal)
        has_questions = isinstance(mapping.get("question", ""), str) and isinstance(fields.get("question"), list)
        questions = fields.pop("question") if has_questions else None
        sample = Sample.from_row(fields, folder, row.place)
        if box_format and sample.labelled and sample.task in _BOX_TASKS:
            sample = with_pixel_boxes(sample, box_format)
        return [sample] if questions is None else _one_for_each(questions, sample)

    if path:
        samples = convert_files(path, media, convert, [*mapped_columns, *get_args(Field)])
    else:
        samples = convert_rows(_dataset_rows(str(dataset), subset, split), media or Path.cwd(), convert)
    yield from with_clipped_spans(samples)


def _one_for_each(questions: list[Any], sample: Sample) -> list[Sample]:
    """Returns a sample for each of the phrases that describe one box, as RefCOCO has them."""
    are_texts = questions and all(isinstance(question, str) for question in questions)
    if not are_texts or sample.task not in ("", "grounding"):
        raise UserError("`question` should hold text, or for grounding a list of phrases that all describe the box")
    samples = []
    for index, question in enumerate(questions):
        samples.append(replace(sample, id=f"{sample.id}-{index}" if sample.id else "", question=question))
    return samples


def _filled_cells(cells: list[Any]) -> list[Any]:
    """Returns the cells without the empty ones at the end, as for a question with fewer choices."""
    filled = [cell for cell in cells if cell not in (None, "")]
    if filled != cells[: len(filled)]:
        raise UserError("an empty cell comes before a filled one, which would shift the letters; fill or move it")
    return filled


def _choice_letter(cell: Any, first_number: int) -> str:
    index = int(cell) - first_number
    if not 0 <= index < len(ascii_uppercase):
        raise UserError(f"the answer {cell} is not the number of a choice, counted from {first_number}")
    return ascii_uppercase[index]


def _with_decimal_point(cell: Any, decimal: str) -> Any:
    """Rewrites a number such as 1.234,5 as 1234.5 where the decimal mark is a comma. Other cells stay as they are."""
    if isinstance(cell, list):
        return [_with_decimal_point(item, decimal) for item in cell]
    if not isinstance(cell, str) or not re.fullmatch(r"-?[\d.,]+%?", cell):
        return cell
    has_points_between_thousands = re.fullmatch(r"-?[1-9]\d{0,2}(\.\d{3})+%?", cell)
    if decimal == "," and ("," in cell or has_points_between_thousands):
        return cell.replace(".", "").replace(",", ".")
    return str(cell)  # a plain str, which drops the reader's mark on a cell such as 1,234 that it found ambiguous


def _dataset_rows(name: str, subset: str | None, split: str) -> Iterator[Row]:
    """Yields the rows of a data set on the Hugging Face Hub, or of one saved to a folder."""
    try:
        import datasets
        from datasets import load_dataset  # which a mere folder called `datasets` lacks
    except ImportError:
        raise UserError("`dataset` needs the datasets package: pip install datasets") from None
    is_saved = Path(name, "state.json").is_file() or Path(name, "dataset_dict.json").is_file()
    try:
        data = datasets.load_from_disk(name) if is_saved else load_dataset(name, subset, split=split)
    except datasets.exceptions.DatasetsError as error:
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UserError(f"the datasets package cannot read {name} ({reason}); check its files") from None
    if isinstance(data, dict):
        if split not in data:
            raise UserError(f"{name} has no split {split!r}; choose from {', '.join(data)}")
        data = data[split]
    class_names = {}
    for column, feature in data.features.items():
        if isinstance(feature, datasets.ClassLabel):
            class_names[column] = feature.names
    # As Arrow, media comes as bytes or a path, and is not decoded.
    rows = chain.from_iterable(batch.to_pylist() for batch in data.with_format("arrow").iter(32))
    for number, cells in enumerate(rows, start=1):
        for column, names in class_names.items():
            class_number = cells[column]
            cells[column] = names[class_number] if class_number in range(len(names)) else None
        yield Row(cells, f"{name}, row {number}")
