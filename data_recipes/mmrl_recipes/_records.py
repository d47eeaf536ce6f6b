"""What the recipes for other trainers' files share."""

import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from mmrl import Row, Sample, UserError, read_rows
from mmrl_recipes._folders import files_in, refuse_mixed_splits

Convert = Callable[[Row], Mapping[str, Any]]  # into mmrl's row format
_TABLES = {".parquet", ".jsonl", ".json", ".csv", ".tsv"}


def convert_files(
    path: Path, media: Path | None, convert: Convert, columns: Collection[str] = ()
) -> Iterator[Sample | UserError]:
    """`path` is one file, a folder of shards, or a pattern such as `data/train-*.parquet`.

    Media paths count from `media`, or else from each file.
    """
    files = [path]
    if path.is_dir():
        files = files_in(path, _TABLES)
        refuse_mixed_splits(path, (file.relative_to(path).as_posix() for file in files), path / "train-*")
    elif "*" in path.name:
        files = sorted(path.parent.glob(path.name)) or files
    for file in files:
        yield from convert_rows(read_rows(file, columns), media or file.parent, convert)


def convert_rows(rows: Iterable[Row], media: Path, convert: Convert) -> Iterator[Sample | UserError]:
    for row in rows:
        try:
            yield Sample.from_row(convert(row), media, row.place)
        except UserError as error:
            yield UserError(f"{row.place}: {error}")
        except (KeyError, IndexError, TypeError, AttributeError, ValueError) as error:
            yield UserError(
                f"{row.place}: the row is not laid out as this recipe expects ({type(error).__name__}: {error})"
            )


def bare_answer(solution: Any) -> Any:
    """Without the tags and the box in which other trainers store an answer."""
    if not isinstance(solution, str):
        return solution
    if "<answer>" in solution:
        solution = solution.rpartition("<answer>")[2].partition("</answer>")[0]
    solution = solution.strip()
    return solution[len("\\boxed{") : -1] if solution.startswith("\\boxed{") and solution.endswith("}") else solution


def task_and_answer(solution: Any, task: str | None, has_video: bool = False) -> dict[str, Any]:
    """Boxes written as the model would write them become a label. With no `task`, the answer's shape decides."""
    answer = bare_answer(solution)
    value = _decoded(answer) if task in (None, "grounding", "detection") else answer
    value = [value] if isinstance(value, dict) and "bbox_2d" in value else value
    if isinstance(value, list) and value and all(isinstance(each, dict) and "bbox_2d" in each for each in value):
        if task == "grounding" or (len(value) == 1 and "label" not in value[0]):
            return {"task": task or "grounding", "answer": value[0]["bbox_2d"] if len(value) == 1 else value}
        return {"task": "detection", "answer": [{"label": each["label"], "box": each["bbox_2d"]} for each in value]}
    if task == "detection" and value in ("None", "none", None):
        return {"task": task, "answer": []}
    is_box = isinstance(answer, list) and len(answer) == 4 and all(isinstance(each, int | float) for each in answer)
    return {
        "task": task or ("grounding" if is_box else "video_qa" if has_video else "vqa"),
        "answer": value if task else answer,
    }


def _decoded(text: Any) -> Any:
    if not isinstance(text, str):
        return text
    body = text.removeprefix("```json").strip("` \n")
    for candidate in body, body.replace("'", '"'):
        try:
            return json.loads(candidate) if candidate.startswith(("[", "{")) else body
        except (ValueError, RecursionError):
            continue
    return text
