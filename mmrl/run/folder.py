"""The files that a run leaves: its resolved config, its metrics, its rollouts and its gallery."""

import json
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any

import yaml

from mmrl.config.schema import Config
from mmrl.core.console import notice
from mmrl.core.errors import UserError, suggestion
from mmrl.core.group import Group
from mmrl.run.gallery_items import GalleryItem
from mmrl.run.lock import RunLock
from mmrl.run.logs import lines_until

ROLLOUT_FORMAT = 1
METRICS, ROLLOUTS, GALLERY = _LOGS = "metrics.jsonl", "rollouts.jsonl", "gallery.jsonl"


class RunFolder:
    def __init__(self, config: Config) -> None:
        assert config.output
        self.path = config.output
        self.logs = [self.path / name for name in _LOGS]
        self._config = config.model_dump(mode="json")

    def claim(self) -> RunLock:
        """Changes nothing that is there, so it can come before a model loads."""
        if (self.path / "config.yaml").exists() and not any((self.path / name).exists() for name in (".lock", *_LOGS)):
            raise UserError(f"output: {self.path} holds a config.yaml that is not a run's; choose another folder")
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            return RunLock(self.path)
        except OSError as error:
            raise UserError(f"output: cannot write in {self.path} ({error.strerror}); choose another folder") from None

    def begin(self, step: int) -> None:
        """Cuts the logs back to a checkpoint's step, or starts them anew at step 0."""
        if not step:
            self._set_aside()
        for log in self.logs:
            _cut_back(log, step)
        file, text = self.path / "config.yaml", yaml.safe_dump(self._config, sort_keys=False)
        if step and file.exists() and file.read_bytes() != text.encode():
            file.rename(self.path / f"config-until-step-{step}.yaml")
        replace_file(file, text.encode())

    def record(self, metrics: Mapping[str, float], groups: Sequence[Group]) -> None:
        _append(self.path / ROLLOUTS, ({"step": metrics["step"]} | describe(group) for group in groups))
        _append(self.path / METRICS, [finite(metrics)])

    def show(self, exhibits: Sequence[GalleryItem]) -> None:
        _append(self.path / GALLERY, (each.model_dump() for each in exhibits))

    def replace_last(self, metrics: Mapping[str, float]) -> None:
        earlier = (self.path / METRICS).read_bytes().removesuffix(b"\n").rpartition(b"\n")
        replace_file((self.path / METRICS), earlier[0] + earlier[1] + json.dumps(finite(metrics)).encode() + b"\n")

    def save_evaluation(self, step: int, metrics: Mapping[str, float], files: Mapping[str, Sequence[Group]]) -> Path:
        """Each evaluation gets a folder of its own, since it may be of other data."""
        folder = _unused(self.path / "evaluations", f"step-{step:06}")
        (folder / "metrics.json").write_text(json.dumps(finite(metrics), indent=1))
        (folder / "config.yaml").write_text(yaml.safe_dump(self._config, sort_keys=False), encoding="utf-8")
        for name, groups in files.items():
            _append(folder / f"{name}.jsonl", map(describe, groups))
        return folder

    def _set_aside(self) -> None:
        """Keeps the logs of an attempt that ended before its first checkpoint."""
        if not (metrics := self.path / METRICS).exists() or not metrics.stat().st_size:
            return
        folder = _unused(self.path, "attempt")
        for path in filter(
            Path.exists, (self.path / name for name in ("config.yaml", "tensorboard", "wandb-id", *_LOGS))
        ):
            path.rename(folder / path.name)
        notice(f"{self.path} has no checkpoint, so the run starts again. Its earlier logs are in {folder.name}/.")


def read_metrics(run: Path, until: int) -> list[dict[str, float]]:
    steps = (line.record for line in lines_until(run / METRICS, until))
    return [{key: math.nan if value is None else value for key, value in each.items()} for each in steps]


def ranked_steps(metrics: Sequence[dict[str, float]], metric: str) -> list[int]:
    name, sign = metric.removeprefix("-"), 1 if metric.startswith("-") else -1
    known = {key for step in metrics for key in step}
    # An evaluation's figures are all there once it has run, and the others after the first step.
    if name not in known and ("eval/accuracy" if name.startswith("eval/") else "reward") in known:
        raise UserError(f"train.best_metric: the run logs no {name!r}; {suggestion(name, known)}")
    values = {int(each["step"]): each.get(name, math.nan) for each in metrics if each["step"]}
    scores = {step: sign * value for step, value in values.items() if math.isfinite(value)}
    return sorted(scores, key=scores.__getitem__)


def describe(group: Group) -> dict[str, Any]:
    sample = group.sample
    completions = []
    for completion in group.completions:
        scores = {key: value for key, value in vars(completion).items() if key != "text"}
        completions.append({"turns": [{"role": "assistant", "content": completion.text}]} | scores)
    return {
        "version": ROLLOUT_FORMAT,
        "id": sample.id,
        "source": sample.source,
        "task": sample.task,
        "prompt": group.prompt,
        **({"answer": sample.answer} if sample.labelled else {}),
        "completions": completions,
    }


def finite(metrics: Mapping[str, float]) -> dict[str, float | None]:
    """JSON has no NaN."""
    return {key: value if math.isfinite(value) else None for key, value in metrics.items()}


def _append(path: Path, records: Iterable[Mapping[str, Any]]) -> None:
    with path.open("a", encoding="utf-8") as log:
        log.writelines(json.dumps(record, default=repr) + "\n" for record in records)


def replace_file(path: Path, content: bytes) -> None:
    """In one go, so that a kill leaves the old content or the new."""
    with (partial := path.with_name(f".{path.name}.partial")).open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def _unused(parent: Path, stem: str) -> Path:
    folder = next(each for number in count(1) if not (each := parent / f"{stem}-{number}").exists())
    folder.mkdir(parents=True)
    return folder


def _cut_back(path: Path, step: int) -> None:
    end = max((line.end for line in lines_until(path, step)), default=0)
    with path.open("a+b") as log:
        log.truncate(end)
        log.seek(max(0, end - 1))
        if log.read() not in (b"", b"\n"):
            log.write(b"\n")
