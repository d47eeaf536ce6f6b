"""Checkpoints: the trained tensors, the optimiser and the place in the data, with nothing pickled."""

import json
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from mmrl.errors import UserError

FORMAT = 1


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    step: int
    drawn: list[int]  # rows taken from each training source

    @classmethod
    def latest(cls, run: Path) -> "Checkpoint | None":
        folders = _complete(run)
        if not folders:
            return None
        state = json.loads((folders[-1] / "state.json").read_bytes())
        if state["format"] > FORMAT:
            raise UserError(f"{folders[-1]} has format {state['format']}, from a newer mmrl; upgrade to open it")
        return cls(folders[-1], state["step"], state["drawn"])

    def tensors(self, part: str) -> dict[str, Tensor]:
        """`part` is "weights" or "optimizer"."""
        try:
            return load_file(self.folder / f"{part}.safetensors")
        except (OSError, SafetensorError) as error:
            raise UserError(f"{self.folder} is damaged ({error}); remove it to use the one before") from None


def save_checkpoint(
    run: Path, step: int, drawn: list[int], weights: Mapping[str, Tensor], optimizer: Mapping[str, Tensor]
) -> None:
    """The folder gets its name only when it is whole, and only then are all but the last two removed."""
    partial = run / "checkpoints" / "partial"
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    for part, tensors in [("weights", weights), ("optimizer", optimizer)]:
        save_file(
            {name: tensor.detach().contiguous() for name, tensor in tensors.items()}, partial / f"{part}.safetensors"
        )
    (partial / "state.json").write_text(json.dumps({"format": FORMAT, "step": step, "drawn": drawn}))
    partial.rename(partial.with_name(f"step-{step:06}"))
    for folder in _complete(run)[:-2]:
        (folder / "state.json").unlink()
        shutil.rmtree(folder)


def _complete(run: Path) -> list[Path]:
    folders = (path.parent for path in run.glob("checkpoints/step-*/state.json"))
    return sorted((each for each in folders if each.name[5:].isdecimal()), key=lambda each: int(each.name[5:]))
