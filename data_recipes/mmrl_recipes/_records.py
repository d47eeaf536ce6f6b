"""What the recipes for other trainers' files share."""

import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from mmrl import Row, Sample, UserError, read_rows
from mmrl_recipes._folders import files_in, refuse_mixed_splits

Convert = Callable[[Row], Mapping[str, Any]]  # from a file's row to mmrl's row format
QA_TASKS = ("vqa", "video_qa")
_TABLES = {".parquet", ".jsonl", ".json", ".csv", ".tsv"}


def convert_files(
    path: Path, media: Path | None, convert: Convert, columns: Collection[str] = ()
) -> Iterator[Sample | UserError]:
    """Yields a sample for each row of one file, of a folder of shards, or of a pattern such as `train-*.parquet`.

    Media paths are relative to `media`, or else to each file's folder.
    """
    files = [path]
    if path.is_dir():
        files = files_in(path, _TABLES)
        refuse_mixed_splits(path, (file.relative_to(path).as_posix() for file in files), path / "train-*")
    elif "*" in path.name:
        files = sorted(path.parent.glob(path.name)) or [path]  # a pattern that fits nothing is reported as missing
    for file in files:
        yield from convert_rows(read_rows(file, columns), media or file.parent, convert)


def convert_rows(rows: Iterable[Row], media: Path, convert: Convert) -> Iterator[Sample | UserError]:
    """Yields a sample for each row, or an error that names the row if it cannot be converted."""
    for row in rows:
        try:
            yield Sample.from_row(convert(row), media, row.place)
        except UserError as error:
            yield UserError(f"{row.place}: {error}")
        except (KeyError, IndexError, TypeError, AttributeError, ValueError) as error:
            cause = f"{type(error).__name__}: {error}"
            yield UserError(f"{row.place}: the row is not laid out as this recipe expects ({cause})")


def bare_answer(solution: Any) -> Any:
    """Returns a stored answer without the `<answer>` tags and the `\\boxed{}` that other trainers put around it."""
    if not isinstance(solution, str):
        return solution
    if "<answer>" in solution:
        solution = solution.rpartition("<answer>")[2].partition("</answer>")[0]
    solution = solution.strip()
    if solution.startswith("\\boxed{") and solution.endswith("}"):
        return solution.removeprefix("\\boxed{").removesuffix("}")
    return solution


def task_and_answer(solution: Any, task: str | None, has_video: bool = False) -> dict[str, Any]:
    """Returns a row's `task` and `answer`. With no `task`, the shape of the solution decides it.

    Boxes that are written as a model would write them, under `bbox_2d`, are converted to a label.
    """
    answer = bare_answer(solution)
    value = _parse_json(answer) if task in (None, "grounding", "detection") else answer
    if _is_written_box(value):
        value = [value]
    if isinstance(value, list) and value and all(map(_is_written_box, value)):
        if task == "grounding" or (len(value) == 1 and "label" not in value[0]):
            return {"task": task or "grounding", "answer": value[0]["bbox_2d"] if len(value) == 1 else value}
        return {"task": "detection", "answer": [{"label": item["label"], "box": item["bbox_2d"]} for item in value]}
    if task == "detection" and value in ("None", "none", None):
        return {"task": task, "answer": []}
    if task:
        return {"task": task, "answer": value}
    if isinstance(answer, list) and len(answer) == 4 and all(isinstance(item, int | float) for item in answer):
        return {"task": "grounding", "answer": answer}
    return {"task": "video_qa" if has_video else "vqa", "answer": answer}


def _is_written_box(value: Any) -> bool:
    return isinstance(value, dict) and "bbox_2d" in value


def _parse_json(text: Any) -> Any:
    """Returns the list or the mapping that a text holds, also in a code fence or with single quotes, or else text."""
    if not isinstance(text, str):
        return text
    body = text.removeprefix("```json").strip("` \n")
    if not body.startswith(("[", "{")):
        return body
    for candidate in [body, body.replace("'", '"')]:
        try:
            return json.loads(candidate)
        except (ValueError, RecursionError):
            continue
    return text
