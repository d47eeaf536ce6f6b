"""Documents, each with its key fields in a JSON file, as SROIE's third task has them."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from mmrl import LeftOut, Sample, UserError, read_text
from mmrl_recipes._boxes import Item
from mmrl_recipes._file_index import FileIndex
from mmrl_recipes._folders import IMAGES, files_in, find_child
from mmrl_recipes._paths import takes_text_paths


@takes_text_paths
def key_fields(
    root: Path, images: Path | None = None, labels: Path | None = None, fields: list[str] | None = None
) -> Iterator[Item]:
    """Yields a `structured` row for each JSON file. `fields` picks some of their keys; by default all are asked for.

    A field that a file lacks becomes null, so that the prompt does not give away which fields a document has.
    """
    image_files = FileIndex(images or find_child(root, "img", "images") or root, IMAGES)
    by_file: dict[Path, dict[str, Any]] = {}
    for file in files_in(labels or find_child(root, "key", "keys", "entities") or root, {".json", ".txt"}):
        try:
            by_file[file] = _read_fields(file)
        except UserError as error:
            yield error
    known = list(dict.fromkeys(name for label in by_file.values() for name in label))
    unknown = [name for name in fields or [] if name not in known]
    if unknown:
        raise UserError(f"fields: no file has {unknown[0]!r}; choose from {', '.join(known)}")
    names = fields or known
    yield LeftOut("images without a file of fields", max(0, len(image_files.paths) - len(by_file)))
    for file, label in by_file.items():
        try:
            image = image_files.find(file.stem)
        except UserError as error:
            yield UserError(f"{file}: {error}")
            continue
        answer = {name: label.get(name) or None for name in names}
        row = Sample(id=image.stem, task="structured", images=[image], answer=answer, origin=str(file))
        yield replace(row, verifier={"fields": names})


def _read_fields(file: Path) -> dict[str, Any]:
    try:
        # A total of 9.00 is read as text, so that it keeps its zeros.
        label = json.loads(read_text(file), parse_float=str, parse_int=str)
    except (json.JSONDecodeError, RecursionError) as error:
        raise UserError(f"{file} is not valid JSON ({error})") from None
    if not isinstance(label, dict) or not all(isinstance(value, str | None) for value in label.values()):
        raise UserError(f'{file} should map each field to its text, as in {{"total": "9.00"}}')
    return label
