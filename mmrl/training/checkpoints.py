"""Checkpoints: the trained tensors, the optimiser and the place in the data, with nothing pickled."""

import json
import shutil
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from mmrl.config.schema import Config
from mmrl.errors import UserError
from mmrl.reporting.run_folder import RunFolder

FORMAT = 1


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    step: int
    drawn: list[int]  # rows taken from each training source
    settings: dict[str, Any]  # the resolved config that it was trained with

    @classmethod
    def latest(cls, run: Path) -> "Checkpoint | None":
        folders = _complete(run)
        if not folders:
            return None
        state = json.loads((folders[-1] / "state.json").read_bytes())
        if state["format"] > FORMAT:
            raise UserError(f"{folders[-1]} has format {state['format']}, from a newer mmrl; upgrade to open it")
        return cls(folders[-1], state["step"], state["drawn"], state["config"])

    def refuse_changes(self, config: Config, sections: Iterable[str]) -> None:
        before, now = dict(_flatten(self.settings)), dict(_flatten(config.model_dump(mode="json")))
        prefixes = tuple(f"{section}." for section in sections)
        changed = [key for key in before | now if before.get(key) != now.get(key) and f"{key}.".startswith(prefixes)]
        if changed:
            listed = ", ".join(f"{key} was {before.get(key)!r}" for key in changed)
            raise UserError(
                f"{config.output} holds a run with other settings ({listed}); restore them, or set another `output`"
            )

    def tensors(self, part: str) -> dict[str, Tensor]:
        """`part` is "weights" or "optimizer"."""
        try:
            return load_file(self.folder / f"{part}.safetensors")
        except (OSError, SafetensorError) as error:
            raise UserError(f"{self.folder} is damaged ({error}); remove it to use the one before") from None


def save_checkpoint(
    config: Config, step: int, drawn: list[int], weights: Mapping[str, Tensor], optimizer: Mapping[str, Tensor]
) -> None:
    """The folder gets its name only when it is whole, and only then are all but the last two removed."""
    run = RunFolder(config).path
    partial = run / "checkpoints" / "partial"
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    for part, tensors in [("weights", weights), ("optimizer", optimizer)]:
        save_file(
            {name: tensor.detach().contiguous() for name, tensor in tensors.items()}, partial / f"{part}.safetensors"
        )
    state = {"format": FORMAT, "step": step, "drawn": drawn, "config": config.model_dump(mode="json")}
    (partial / "state.json").write_text(json.dumps(state))
    partial.rename(partial.with_name(f"step-{step:06}"))
    for folder in _complete(run)[:-2]:
        (folder / "state.json").unlink()
        shutil.rmtree(folder)


def _complete(run: Path) -> list[Path]:
    folders = (path.parent for path in run.glob("checkpoints/step-*/state.json"))
    return sorted((each for each in folders if each.name[5:].isdecimal()), key=lambda each: int(each.name[5:]))


def _flatten(value: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _flatten(item, f"{prefix}.{key}" if prefix else str(key))
    else:
        yield prefix, value
