"""A whole config, and its smaller sections. The docstrings of keys become the JSON Schema and docs/config.md."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from mmrl.config.algorithm import AlgorithmConfig
from mmrl.config.data import DataConfig
from mmrl.config.model import ModelConfig
from mmrl.config.rollout import RolloutConfig
from mmrl.config.validation import SWITCH, AnchoredPath, ConfigSection, anchored


class TrainConfig(ConfigSection):
    steps: PositiveInt = 500
    prompts_per_step: PositiveInt = 16
    """Of all ranks together."""
    learning_rate: NonNegativeFloat | None = None
    """Of AdamW. By default 1e-6, or 2e-5 with LoRA."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """`linear` and `cosine` go down to 0."""
    warmup_steps: NonNegativeInt = 0
    weight_decay: NonNegativeFloat = 0.0
    max_grad_norm: PositiveFloat = 1.0
    seed: int = Field(default=0, ge=0, lt=2**63)
    """Of the data order, the samples and LoRA's start."""
    eval_every: NonNegativeInt = 0
    """Evaluation also runs before the first step and after the last."""
    save_every: NonNegativeInt = 50
    """The last step is always saved."""
    keep_last: PositiveInt = 2
    """Checkpoints kept."""
    keep_best: NonNegativeInt = 0
    """Further checkpoints kept. A step that is among the best is saved even when no save is due."""
    best_metric: str = Field(default="eval/accuracy", min_length=1)
    """Any logged metric, with `-` in front if less is better."""
    micro_batch_tokens: PositiveInt = 4096
    """Tokens in one pass. Lower it to save memory; the gradient stays the same."""
    gradient_checkpointing: bool = False
    feature_cache_mb: NonNegativeInt = 1024
    """Host memory for a frozen tower's features."""
    profile_step: PositiveInt | None = None
    """Writes that step's torch profiler trace to the run folder."""

    _advice = {
        "lr": "did you mean 'learning_rate'?",
        "batch_size": "did you mean 'prompts_per_step'?",
        "gradient_accumulation_steps": "a step is split to fit `micro_batch_tokens` by itself",
        **{key: f"did you mean 'rollout.{key}'?" for key in ("group_size", "temperature", "max_new_tokens")},
    }


class DistributedConfig(ConfigSection):
    processes: PositiveInt | None = None
    """On this machine. By default one for each GPU."""
    zero: Literal["auto", 0, 1, 2, 3] = "auto"
    """ZeRO's stage. `auto` is 2 for full fine-tuning on several GPUs where DeepSpeed is installed, else 0."""
    offload_optimizer: bool = False
    """Keep the optimiser in host memory."""
    deepspeed: AnchoredPath | None = None
    """A DeepSpeed JSON file of your own."""
    timeout: PositiveFloat = 3600.0
    """Seconds that a rank waits for another that is still alive."""

    _advice = dict.fromkeys(["stage", "zero_stage"], "did you mean 'zero'?")


class WandbConfig(ConfigSection):
    project: str = "mmrl"
    entity: str | None = None
    """By default your account's."""
    name: str | None = None
    """By default the run folder's."""


class LoggingConfig(ConfigSection):
    gallery: bool = True
    """Keep a few groups, with small copies of their media, for the report."""
    tensorboard: bool = False
    """Write the metrics to `tensorboard/` in the run folder."""
    wandb: Annotated[WandbConfig | None, SWITCH] = None
    """Send the metrics and the config to Weights & Biases."""


STAGE_KEYS = {
    "data": ("train", "eval", "curriculum"),
    "rollout": ("group_size", "max_new_tokens", "min_new_tokens", "temperature"),
    "train": (
        *("steps", "prompts_per_step", "learning_rate", "schedule", "warmup_steps"),
        *("eval_every", "save_every", "micro_batch_tokens"),
    ),
}


class StageConfig(ConfigSection):
    """Overrides of the config's own sections."""

    name: str = Field(default="", pattern=r"^[\w.-]*$")
    data: dict[str, Any] = Field(default_factory=dict)
    """`train`, `eval` and `curriculum`."""
    tasks: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """Any option."""
    rollout: dict[str, Any] = Field(default_factory=dict)
    """`group_size`, `max_new_tokens`, `min_new_tokens` and `temperature`."""
    algorithm: dict[str, Any] = Field(default_factory=dict)
    """Any key. Another `name` starts from that preset alone."""
    train: dict[str, Any] = Field(default_factory=dict)
    """The numbers of steps and prompts, the learning rate's keys, `eval_every`, `save_every`, `micro_batch_tokens`."""

    _advice = {
        **dict.fromkeys(
            ["model", "distributed", "logging", "plugins", "output"], "all stages share it, so set it at the top"
        ),
        "steps": "did you mean 'train.steps'?",
    }

    @field_validator("data", "rollout", "train")
    @classmethod
    def _keep_to_what_can_change(cls, given: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        allowed = STAGE_KEYS[info.field_name or ""]
        if others := [key for key in given if key not in allowed]:
            raise ValueError(f"a stage cannot set `{others[0]}`, only {', '.join(allowed)}; others go at the top")
        return given


def as_plugin(plugin: Any) -> Any:
    return str(anchored(plugin)) if str(plugin).endswith(".py") else plugin


class Config(ConfigSection):
    version: Literal[1] = 1
    """Of the config format."""
    model: ModelConfig
    data: DataConfig
    tasks: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """Options, by task name."""
    rollout: RolloutConfig = Field(default_factory=RolloutConfig)
    algorithm: AlgorithmConfig = Field(default_factory=AlgorithmConfig)
    train: TrainConfig = Field(default_factory=TrainConfig)
    stages: list[StageConfig] = Field(default_factory=list)
    """They run in turn, and each overrides the top level key by key."""
    distributed: DistributedConfig = Field(default_factory=DistributedConfig)
    logging: LoggingConfig = Field(default_factory=LoggingConfig)
    plugins: list[Annotated[str, BeforeValidator(as_plugin)]] = Field(default_factory=list)
    """Python files or module names."""
    output: AnchoredPath | None = None
    """The run folder. By default `runs/` and the config's name, in the working directory."""

    _advice = dict.fromkeys(["report_to", "logger", "loggers", "wandb", "tensorboard"], "set it under 'logging'")

    @model_validator(mode="before")
    @classmethod
    def _skip_empty_sections(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        return {key: value for key, value in values.items() if value is not None or key not in cls.model_fields}

    @model_validator(mode="after")
    def _combine_only_what_can_be(self) -> Self:
        algorithm, curriculum = self.algorithm, self.data.curriculum
        if curriculum and algorithm.supervised:
            raise ValueError("data.curriculum follows the rewards of rollouts, and sft has none; set it to null")
        waiting = {"algorithm.refill": algorithm.refill, "algorithm.temporal": algorithm.temporal}
        for key, setting in (waiting | {"data.curriculum": curriculum}).items():
            if setting and self.rollout.server.overlap:
                raise ValueError(f"{key} acts on a rollout before the next can start; turn off rollout.server.overlap")
        if algorithm.length_bonus and algorithm.length_bonus.min_tokens > self.rollout.max_new_tokens:
            raise ValueError("no completion can reach algorithm.length_bonus.min_tokens; raise rollout.max_new_tokens")
        return self
