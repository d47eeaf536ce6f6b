"""Checkpoints: the trained tensors, the optimiser and the run's state, with nothing pickled."""

import json
import os
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from mmrl.config.schema import Config
from mmrl.config.stages import stage_of_step, stages_of
from mmrl.core.errors import UserError
from mmrl.distributed.cluster import Cluster
from mmrl.rollout.collector import Place

FORMAT = 1
_FILE_BYTES = 2 << 30  # bounds the host memory that a save takes


class State(BaseModel):
    """`state.json`. The schedule and all random draws follow from the config, the step and the place."""

    format: int = FORMAT
    step: int
    config: dict[str, Any]  # resolved
    dtype: str  # that the model computed in
    rows: list[int]  # for each training source of the step's stage, as is the next
    bad_rows: list[list[int]]
    place: Place
    tasks: list[dict[str, Any]]  # each rank's task states, by task
    files: dict[str, list[str]] = {}  # of the parts "weights" and "optimizer"


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        with _reading(folder):
            stored = json.loads((folder / "state.json").read_bytes())
            if stored["format"] > FORMAT:
                raise UserError(f"{folder} has format {stored['format']}, from a newer mmrl; upgrade to open it")
            self.state = State.model_validate(stored)
        self.step = self.state.step

    @classmethod
    def latest(cls, run: Path) -> "Checkpoint | None":
        folders = complete(run)
        return cls(folders[max(folders)]) if folders else None

    @property
    def config(self) -> Config:
        """The settings that decide what the weights mean. Keys that are newer than the run have their defaults."""
        stored = self.state.config
        kept = {section: stored[section] for section in ("model", "rollout", "algorithm", "train", "stages")}
        return Config.model_validate(kept | {"data": {key: stored["data"][key] for key in ("train", "curriculum")}})

    def refuse_changes(self, config: Config, sections: Iterable[str]) -> None:
        self._refuse_changes(self.config, config, sections)

    def refuse_other_training(self, config: Config) -> None:
        """The stages that have begun must be as they were. The one at hand may grow, and those to come may change."""
        self.refuse_changes(config, ["model", "train.seed"])
        before, now = stages_of(self.config), stages_of(config)
        reached = stage_of_step(before, self.step).number
        for old, new in zip(before[: reached + 1], now, strict=False):
            sections = ["data.train", "data.curriculum", "algorithm", *["train.steps"] * (old.number < reached)]
            self._refuse_changes(old.config, new.config, sections, new.place)
        if stage_of_step(now, self.step).number != reached:
            raise UserError(
                f"{config.output} is at step {self.step}, in stages.{reached}, and these `stages` put that step in "
                "another; restore them, or set another `output`"
            )

    def _refuse_changes(self, old: Config, new: Config, sections: Iterable[str], place: str = "") -> None:
        before, now = (dict(_flatten(each.model_dump(mode="json"))) for each in (old, new))
        prefixes = tuple(f"{section}." for section in sections)
        changed = [key for key in before | now if before.get(key) != now.get(key) and f"{key}.".startswith(prefixes)]
        if changed:
            listed = ", ".join(f"{place}{key} was {before.get(key)!r}" for key in changed)
            raise UserError(
                f"{new.output} holds a run with other settings ({listed}); restore them, or set another `output`"
            )

    def tensors(self, part: str) -> Mapping[str, Tensor]:
        return _StoredTensors(self.folder, self.state.files.get(part, []))


class _StoredTensors(Mapping[str, Tensor]):
    """Reads each tensor when it is asked for."""

    def __init__(self, folder: Path, files: Sequence[str]) -> None:
        with _reading(folder):
            opened: list[Any] = [safe_open(folder / name, "pt") for name in files]
        self._folder, self._files = folder, {name: file for file in opened for name in file.keys()}  # noqa: SIM118

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._files:
            raise UserError(f"{self._folder} has no tensor {name}, so it is of another model; set another `output`")
        tensor: Tensor = self._files[name].get_tensor(name)
        return tensor

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)


def complete(run: Path) -> dict[int, Path]:
    folders = (path.parent for path in run.glob("checkpoints/step-*/state.json"))
    return {int(folder.name[5:]): folder for folder in folders if folder.name[5:].isdecimal()}


def save_checkpoint(run: Path, state: State, tensors: Iterable[tuple[str, str, Tensor]], cluster: Cluster) -> Path:
    """The ranks take turns with the tensors. The folder gets its name only when all of it is on the disk."""
    partial, final = run / "checkpoints" / "partial", run / "checkpoints" / f"step-{state.step:06}"
    writer = _Writer(partial, cluster.rank)
    try:
        with cluster.sync_errors(), _writing(final):
            if cluster.is_main:
                shutil.rmtree(partial, ignore_errors=True)
                partial.mkdir(parents=True)
        loads = [0] * cluster.size
        for part, name, tensor in tensors:
            rank = loads.index(min(loads))
            loads[rank] += tensor.nbytes
            if rank == cluster.rank:
                writer.add(part, name, tensor)
        with cluster.sync_errors(), _writing(final):
            writer.finish()
        written = cluster.all_gather(writer.files)
        state.files = {part: [name for own in written for name in own[part]] for part in writer.files}
        with cluster.sync_errors(), _writing(final):
            if cluster.is_main:
                (partial / "state.json").write_text(json.dumps(state.model_dump(mode="json")), encoding="utf-8")
                flush_to_disk(partial / "state.json", partial)
                shutil.rmtree(final, ignore_errors=True)  # what a kill left of an older one
                partial.rename(final)
                flush_to_disk(final.parent)
    finally:
        if cluster.is_main:
            shutil.rmtree(partial, ignore_errors=True)
    return final


def prune(run: Path, keep_last: int, also: Collection[int]) -> None:
    folders = complete(run)
    kept = {folders[step] for step in [*sorted(folders)[-keep_last:], *also] if step in folders}
    for folder in run.glob("checkpoints/step-*"):
        if folder not in kept and folder.name[5:].isdecimal():
            (folder / "state.json").unlink(missing_ok=True)  # first, so that half a folder never counts
            shutil.rmtree(folder)


def flush_to_disk(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


class _Writer:
    """Keeps an error until the end, because the other ranks need this one to go on gathering."""

    def __init__(self, folder: Path, rank: int) -> None:
        self._folder, self._rank = folder, rank
        self.files: dict[str, list[str]] = {"weights": [], "optimizer": []}
        self._waiting: dict[str, dict[str, Tensor]] = {part: {} for part in self.files}
        self._error: Exception | None = None

    def add(self, part: str, name: str, tensor: Tensor) -> None:
        self._waiting[part][name] = tensor.detach().cpu().contiguous()
        if sum(each.nbytes for each in self._waiting[part].values()) >= _FILE_BYTES:
            self._write(part)

    def finish(self) -> None:
        for part in self.files:
            self._write(part)
        if self._error:
            raise self._error

    def _write(self, part: str) -> None:
        tensors, self._waiting[part] = self._waiting[part], {}
        if tensors and not self._error:
            self.files[part].append(f"{part}-{self._rank}-{len(self.files[part])}.safetensors")
            try:
                save_file(tensors, path := self._folder / self.files[part][-1])
                flush_to_disk(path)
            except (OSError, SafetensorError) as error:
                self._error = error


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise UserError(
            f"cannot write {folder} ({error}). Earlier checkpoints are whole: free some space, and run it again"
        ) from None


@contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError, json.JSONDecodeError, ValidationError, KeyError) as error:
        reason = str(error).splitlines()[0]
        raise UserError(f"{folder} is damaged ({reason}); remove it to use the one before") from None


def _flatten(value: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _flatten(item, f"{prefix}.{key}" if prefix else str(key))
    else:
        yield prefix, value
