"""The files that a run leaves: its resolved config, its metrics and its rollouts."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from mmrl.config.schema import Config
from mmrl.errors import UserError
from mmrl.group import Group
from mmrl.reporting.console import notice

ROLLOUT_FORMAT = 1
_LOGS = "metrics.jsonl", "rollouts.jsonl"
_FIXED_FOR_A_RUN = "model", "data.train", "algorithm", "train.seed"


class RunFolder:
    def __init__(self, config: Config) -> None:
        assert config.output
        self.path = config.output
        self._config = config.model_dump(mode="json")

    def check(self, resuming: bool) -> None:
        """Changes nothing, so it can come before a model loads."""
        if resuming:
            self.refuse_changes(_FIXED_FOR_A_RUN)
        elif (self.path / "config.yaml").exists() and not (self.path / _LOGS[0]).exists():
            raise UserError(f"output: {self.path} holds a config.yaml that is not a run's; choose another folder")
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(f"output: cannot make {self.path} ({error.strerror}); choose another folder") from None

    def refuse_changes(self, sections: Iterable[str]) -> None:
        before = dict(_flatten(yaml.safe_load((self.path / "config.yaml").read_bytes())))
        now, prefixes = dict(_flatten(self._config)), tuple(f"{section}." for section in sections)
        changed = [key for key in before | now if before.get(key) != now.get(key) and f"{key}.".startswith(prefixes)]
        if changed:
            listed = ", ".join(f"{key} was {before.get(key)!r}" for key in changed)
            raise UserError(
                f"{self.path} holds a run with other settings ({listed}); restore them, or set another `output`"
            )

    def open(self, step: int | None) -> list[dict[str, float]]:
        """Cuts the logs back to a checkpoint's step, or starts them anew. Returns the metrics that remain."""
        if step is None:
            self._set_aside()
        for name in _LOGS:
            with (self.path / name).open("a+b") as log:
                log.seek(0)
                log.truncate(sum(len(line) for line in log if line.endswith(b"\n") and _step(line) <= (step or 0)))
        (self.path / "config.yaml").write_text(yaml.safe_dump(self._config, sort_keys=False), encoding="utf-8")
        return [json.loads(line) for line in (self.path / _LOGS[0]).read_bytes().splitlines()]

    def record(self, metrics: Mapping[str, float], groups: Sequence[Group]) -> None:
        self._append(_LOGS[1], ({"step": metrics["step"]} | describe(group) for group in groups))
        self._append(_LOGS[0], [{key: value if math.isfinite(value) else None for key, value in metrics.items()}])

    def _append(self, name: str, records: Iterable[Mapping[str, Any]]) -> None:
        with (self.path / name).open("a", encoding="utf-8") as log:
            log.writelines(json.dumps(record, default=repr) + "\n" for record in records)

    def _set_aside(self) -> None:
        """Keeps the logs of an attempt that ended before its first checkpoint."""
        if not (metrics := self.path / _LOGS[0]).exists() or not metrics.stat().st_size:
            return
        number = 1
        while (folder := self.path / f"attempt-{number}").exists():
            number += 1
        folder.mkdir()
        for path in filter(Path.exists, (self.path / name for name in ("config.yaml", *_LOGS))):
            path.rename(folder / path.name)
        notice(f"{self.path} has no checkpoint, so the run starts again. Its earlier logs are in {folder.name}/.")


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


def _step(line: bytes) -> int:
    return int(json.loads(line)["step"])


def _flatten(value: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _flatten(item, f"{prefix}.{key}" if prefix else str(key))
    else:
        yield prefix, value
