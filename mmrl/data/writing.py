"""Writes samples as rows. The file appears only when it is whole."""

import hashlib
import io
import json
import os
from collections.abc import Iterable
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

from PIL import Image

from mmrl.core.errors import UserError
from mmrl.core.rows import sample_to_row
from mmrl.core.sample import Sample
from mmrl.data.spool import Spool

_SIGNATURES = {b"\x89PNG": ".png", b"\xff\xd8": ".jpg", b"ftyp": ".mp4"}


def check_destination(path: Path, force: bool) -> None:
    if path.suffix.lower() not in (".jsonl", ".json", ".parquet"):
        raise UserError(f"{path}: rows are written to .jsonl, .json or .parquet files")
    if path.exists() and (not force or path.is_dir()):
        raise UserError(f"{path} already exists; choose another name, or replace a file with --force")


def write_samples(samples: Iterable[Sample], path: Path) -> int:
    """Media files are named relative to `path`. Media in memory goes into Parquet, or else into a folder beside it."""
    path = path.parent.resolve() / path.name
    partial, count = path.with_name(f".{path.name}.partial"), 0
    embed = path.suffix.lower() == ".parquet"

    def rows() -> Iterable[dict[str, Any]]:
        nonlocal count
        for sample in samples:
            count += 1
            yield sample_to_row(sample, lambda media: _store(media, path, embed))

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if embed:
            _write_parquet(rows(), partial)
        else:
            _write_json(rows(), partial, as_list=path.suffix.lower() == ".json")
        partial.replace(path)
    except OSError as error:
        raise UserError(f"cannot write {path} ({error.strerror})") from None
    finally:
        if partial.exists():
            partial.unlink()
    return count


def _store(media: Any, destination: Path, embed: bool) -> Any:
    if isinstance(media, Image.Image):
        media.save(file := io.BytesIO(), "PNG")
        media = file.getvalue()
    if isinstance(media, bytes):
        if embed:
            return {"bytes": media}
        suffix = next((suffix for start, suffix in _SIGNATURES.items() if start in media[:8]), "")
        target = destination.with_name(f"{destination.stem}_media") / (hashlib.sha256(media).hexdigest()[:24] + suffix)
        target.parent.mkdir(exist_ok=True)
        target.write_bytes(media)
        media = target
    folder, name = os.path.split(media)
    relative = _route(os.path.abspath(folder), destination) + name
    return {"path": relative} if embed else relative


@lru_cache(maxsize=1024)
def _route(folder: str, destination: Path) -> str:
    route = Path(os.path.relpath(folder, destination.parent)).as_posix()
    return "" if route == "." else f"{route}/"


def _json(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False, default=str)
    return text.encode(errors="backslashreplace").decode()  # a lone surrogate becomes its JSON escape


def _write_json(rows: Iterable[dict[str, Any]], path: Path, as_list: bool) -> None:
    with path.open("w", encoding="utf-8") as file:
        if not as_list:
            file.writelines(_json(row) + "\n" for row in rows)
            return
        file.write("[")
        file.writelines(("," if number else "") + "\n" + _json(row) for number, row in enumerate(rows))
        file.write("\n]\n")


def _write_parquet(rows: Iterable[dict[str, Any]], path: Path) -> None:
    """Columns whose type varies by row are JSON, which also tells a missing answer from a null one."""
    import pyarrow as pa
    import pyarrow.parquet

    spool, names = Spool[dict[str, Any]](), dict[str, None]()
    for row in rows:
        spool.append(row)
        names |= dict.fromkeys(row)
    media = pa.list_(pa.struct({"bytes": pa.binary(), "path": pa.string(), "start": pa.float64(), "end": pa.float64()}))
    types = dict.fromkeys(["id", "task", "source", "question", "system", "completion"], pa.string())
    types |= {"images": media, "videos": media}
    schema, waiting = pa.schema({name: types.get(name, pa.json_()) for name in names}), iter(spool)
    with pyarrow.parquet.ParquetWriter(path, schema) as writer:
        while batch := list(islice(waiting, 256)):
            cells = [{name: value if name in types else _json(value) for name, value in row.items()} for row in batch]
            writer.write_table(pa.Table.from_pylist(cells, schema))
