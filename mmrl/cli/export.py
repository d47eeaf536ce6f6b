"""`mmrl export`: a checkpoint as a folder that transformers, peft and vLLM load."""

import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from mmrl.core.console import printable
from mmrl.core.errors import UserError
from mmrl.models.adapters import merged
from mmrl.models.family import Family
from mmrl.models.loading import load_adapter, load_base, load_family, load_weights
from mmrl.models.trainable import choose_trainable
from mmrl.reporting.model_card import MARK, model_card
from mmrl.run.checkpoints import Checkpoint, complete
from mmrl.run.folder import ranked_steps, read_metrics


def export_run(run: Path, output: Path, step: str, as_adapter: bool, dtype: str | None, force: bool) -> None:
    checkpoint = _choose(run, step)
    config, precision = checkpoint.config, getattr(torch, dtype or checkpoint.state.dtype)
    if as_adapter and not config.model.lora:
        raise UserError(f"{run} trained all weights, so it has no adapter; leave out --adapter")
    _check_destination(output, force)
    family = load_family(config.model)
    for needed in run, Path(config.model.name), Path(family.base_name):
        if needed.resolve().is_relative_to(output.resolve()):
            raise UserError(f"{output} holds {needed}, which the run needs; choose another folder")
    model = load_weights(family, torch.device("cpu"), precision)
    adapted = choose_trainable(model, family.language_model(model), config.model, seed=0)
    saved = checkpoint.tensors("weights")
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            weight.data = saved[name].to(torch.float32 if adapted else precision)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{output.name}-", dir=output.parent) as scratch:
            folder = Path(scratch, "new")
            if as_adapter:
                _save_adapter(adapted, family, precision, folder)
            else:
                (merged(adapted) if adapted else model).save_pretrained(folder)
            family.limited_processor().save_pretrained(folder)
            card = model_card(checkpoint.state, config, family, read_metrics(run, checkpoint.step), as_adapter)
            (folder / "README.md").write_text(card, encoding="utf-8")
            if output.exists():
                output.rename(Path(scratch, "old"))
            folder.rename(output)
    except (OSError, SafetensorError) as error:
        raise UserError(f"cannot write {output} ({error}); choose another folder, or free some space") from None
    print(printable(f"Wrote step {checkpoint.step} to {output}."))


def _choose(run: Path, step: str) -> Checkpoint:
    if not (folders := complete(run)):
        raise UserError(f"{run} has no checkpoint; give the `output` folder of a run that has saved one")
    last = Checkpoint(folders[max(folders)])
    if step == "last":
        return last
    if step == "best":
        metric = last.config.train.best_metric
        ranked = ranked_steps(read_metrics(run, last.step), metric)
        if not ranked:
            raise UserError(f"--step best: {run} has not logged {metric}; give a step or `last`")
        step = str(ranked[0])
    if not step.isdecimal() or int(step) not in folders:
        steps = ", ".join(map(str, sorted(folders)))
        raise UserError(f"--step: {run} has no checkpoint of step {step}; choose from {steps} (see train.keep_best)")
    return Checkpoint(folders[int(step)])


def _check_destination(output: Path, force: bool) -> None:
    if not output.exists() or (output.is_dir() and not os.listdir(output) and not output.samefile(".")):
        return
    card = output / "README.md"
    if not card.is_file() or MARK not in card.read_text(encoding="utf-8", errors="replace"):
        raise UserError(f"{output} exists and is not an export; choose a new folder")
    if not force:
        raise UserError(f"{output} holds an earlier export; choose another folder, or replace it with --force")


def _save_adapter(adapted: Any, family: Family, dtype: torch.dtype, folder: Path) -> None:
    if family.base_name != family.limits.name:
        # The run started from an adapter. Side by side, the two make one for the original model.
        adapted.save_pretrained(folder, save_embedding_layers=False)
        adapted = load_adapter(family, load_base(family, dtype))
        adapted.load_adapter(folder, "run", torch_device="cpu")
        adapted.add_weighted_adapter(["start", "run"], [1.0, 1.0], "default", combination_type="cat")
        shutil.rmtree(folder)
    adapted.peft_config["default"].base_model_name_or_path = family.base_name
    adapted.save_pretrained(folder, selected_adapters=["default"], save_embedding_layers=False)
