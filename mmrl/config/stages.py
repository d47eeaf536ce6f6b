"""A run is a series of stages, each with a whole config of its own. A config without `stages` has one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from mmrl.config.schema import Config, StageConfig
from mmrl.config.validation import KEEP_UNSET, validate

_SEED_STRIDE = 1_000_003  # Each stage has its own seed, so that it does not repeat the random numbers of the last.


@dataclass(frozen=True)
class Stage:
    """One stage of a run, which covers the steps from `start + 1` to `end`."""

    number: int  # counted from 0
    name: str  # empty in a config without `stages`
    config: Config  # the top level with the stage's overrides applied
    start: int  # the number of steps before it

    @property
    def end(self) -> int:
        return self.start + self.config.train.steps

    @property
    def place(self) -> str:
        """Returns the prefix of this stage's keys in a message, such as "stages.1."."""
        return f"stages.{self.number}." if self.name else ""


def stages_of(config: Config) -> list[Stage]:
    """Returns the config's stages in order. Raises UserError if a stage's overrides do not make a valid config."""
    if not config.stages:
        return [Stage(number=0, name="", config=config, start=0)]
    stages = []
    start = 0
    for number, overrides in enumerate(config.stages):
        stage_config = validate(Config, _stage_values(config, overrides), f"stages.{number}")
        stage_config.train.seed = (config.train.seed + number * _SEED_STRIDE) % 2**63
        stage = Stage(number, overrides.name or f"stage-{number + 1}", stage_config, start)
        stages.append(stage)
        start = stage.end
    return stages


def stage_of_step(stages: Sequence[Stage], step: int) -> Stage:
    """Returns the stage that a step belongs to, or the last stage for a step past the end."""
    for stage in stages:
        if step <= stage.end:
            return stage
    return stages[-1]


def _stage_values(config: Config, overrides: StageConfig) -> dict[str, Any]:
    """Returns the top level's values with a stage's keys on top."""
    values = config.model_dump(exclude={"stages"}, context=KEEP_UNSET)
    for section in ("data", "rollout", "train"):
        values[section] |= getattr(overrides, section)
    if "steps" in overrides.train and "epochs" not in overrides.train:
        values["train"]["epochs"] = None
    for task, options in overrides.tasks.items():
        values["tasks"][task] = values["tasks"].get(task, {}) | options
    preset = overrides.algorithm.get("name", config.algorithm.name)
    if preset == config.algorithm.name:
        values["algorithm"] = config.algorithm.own_settings() | overrides.algorithm
    else:
        # Another preset starts afresh, since the first one's parts may make no sense for it.
        values["algorithm"] = dict(overrides.algorithm)
    return values
