"""The README of an exported model."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import yaml

from mmrl.config.schema import Config
from mmrl.config.stages import stage_of_step, stages_of
from mmrl.models.family import Family
from mmrl.run.checkpoints import State

MARK = "Exported by mmrl"


def model_card(
    state: State, config: Config, family: Family, metrics: Sequence[Mapping[str, float]], is_adapter: bool
) -> str:
    """It names no path of the machine that trained it, since a card is often published."""
    on_the_hub = not Path(family.base_name).is_absolute() and not family.base_name.startswith("tiny:")
    header = {"library_name": "peft" if is_adapter else "transformers", "pipeline_tag": "image-text-to-text"}
    header |= {"base_model": family.base_name} if on_the_hub else {}
    base = family.base_name if on_the_hub else Path(family.base_name).name
    video, lora, stages = config.model.video, config.model.lora, stages_of(config)
    reached = stage_of_step(stages, state.step)
    last, methods = reached.config, [stage.config.algorithm.name for stage in stages[: reached.number + 1]]
    sources = zip(last.data.train, state.rows, strict=True)
    size = "" if last.algorithm.supervised else f" x {last.rollout.group_size} completions"
    earlier = "".join(
        f"{', '.join(each.name for each in stage.config.data.train)}, then " for stage in stages[: reached.number]
    )
    settings = {
        "Data": earlier + ", ".join(f"{source.name} ({rows:,} rows)" for source, rows in sources),
        "Method": f"{', then '.join(methods)}, {f'LoRA of rank {lora.rank}' if lora else 'all weights'}",
        "Steps": f"{state.step}, {'the last ' * bool(earlier)}of {last.train.prompts_per_step} prompts{size}",
        "Learning rate": f"{last.train.learning_rate:g}",
        "Images": f"at most {config.model.max_pixels} pixels",
        "Video": f"at most {video.max_frames} frames of {video.max_pixels} pixels",
        "Coordinates": "pixels of the resized image" if family.speaks_pixels else "0 to 1000",
    }
    lines = [
        f"---\n{yaml.safe_dump(header | {'tags': ['mmrl', 'reinforcement-learning']})}---\n",
        f"# {_plain(base)}, trained on verifiable rewards\n",
        f"{MARK} as {'a LoRA adapter' if is_adapter else 'a whole model'}. The base model's licence applies.\n",
        "| Setting | Value |\n|---|---|",
        *(f"| {name} | {_plain(value)} |" for name, value in settings.items()),
    ]
    if metrics and metrics[-1]["step"] == state.step and "eval/accuracy" in metrics[-1]:
        lines.append(f"\n| Held-out data | Before | Step {state.step} |\n|---|---|---|")
        for name in (name for name in metrics[-1] if name.startswith("eval/") and name.endswith("/accuracy")):
            before = f"{metrics[0][name]:.3f}" if metrics[0]["step"] == 0 and name in metrics[0] else ""
            lines.append(f"| {_plain(name.removeprefix('eval/'))} | {before} | {metrics[-1][name]:.3f} |")
    return "\n".join(lines) + "\n"


def _plain(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&]", lambda found: "\\" + found[0], " ".join(text.split()))
