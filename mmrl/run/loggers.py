"""Copies the metrics to TensorBoard and to Weights & Biases. `metrics.jsonl` stays the record."""

import math
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from mmrl.config.schema import Config, WandbConfig
from mmrl.core.console import notice
from mmrl.core.errors import UserError, require


class _Logger(Protocol):
    def log(self, step: int, metrics: Mapping[str, float]) -> None: ...

    def close(self) -> None: ...


class _TensorBoard:
    def __init__(self, folder: Path, step: int) -> None:
        from torch.utils.tensorboard.writer import SummaryWriter

        # `purge_step` hides the steps past the checkpoint, which will be run again.
        self._writer = SummaryWriter(str(folder), purge_step=step + 1 if step else None)

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            self._writer.add_scalar(name, value, step)
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


class _Wandb:
    def __init__(self, config: Config, settings: WandbConfig, run: Path) -> None:
        import wandb

        if not (file := run / "wandb-id").exists():
            file.write_text(uuid.uuid4().hex[:16])
        self._run: Any = wandb.init(
            project=settings.project,
            entity=settings.entity,
            name=settings.name or run.name,
            id=file.read_text().strip(),
            resume="allow",
            reinit="create_new",  # leaves a run of the user's own alone
            dir=run,
            config=config.model_dump(mode="json"),
            settings=wandb.Settings(console="off"),
        )
        # W&B drops whatever comes with an earlier step of its own, as the steps after a resume may.
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        self._run.log({**metrics, "step": step})

    def close(self) -> None:
        self._run.finish()


_OPEN: dict[Path, "Loggers"] = {}  # by run folder, so that a newer Trainer can take over


class Loggers:
    def __init__(self, config: Config, leads: bool) -> None:
        assert config.output
        self._config, self._path, self._leads = config, config.output, leads
        self._open: dict[str, _Logger] = {}
        for name in "tensorboard", "wandb":
            if getattr(config.logging, name):
                require(name, f"logging.{name}")

    def open(self, step: int) -> None:
        """For the steps after `step`."""
        settings = self._config.logging
        if not self._leads or not (settings.tensorboard or settings.wandb) or _OPEN.get(self._path) is self:
            return
        if earlier := _OPEN.get(self._path):
            earlier.close()
        try:
            if settings.tensorboard:
                self._open["tensorboard"] = _TensorBoard(self._path / "tensorboard", step)
            if settings.wandb:
                self._open["wandb"] = _Wandb(self._config, settings.wandb, self._path)
        except Exception as error:
            self.close()
            advice = "; for W&B, run `wandb login` or set WANDB_MODE=offline" * bool(settings.wandb)
            raise UserError(f"logging: a logger cannot start ({type(error).__name__}: {error}){advice}") from error
        _OPEN[self._path] = self

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        figures = {name: value for name, value in metrics.items() if name != "step" and math.isfinite(value)}
        for name, logger in list(self._open.items()):
            try:
                logger.log(step, figures)
            except Exception as error:
                del self._open[name]
                notice(f"Warning: {name} failed at step {step} ({error}). Training goes on without it.")

    def close(self) -> None:
        if _OPEN.get(self._path) is self:
            del _OPEN[self._path]
        while self._open:
            name, logger = self._open.popitem()
            try:
                logger.close()
            except Exception as error:
                notice(f"Warning: {name} may lack the last steps ({error}).")
