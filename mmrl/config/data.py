"""The `data` section and its sources."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from mmrl.config.validation import SWITCH, AnchoredPath, ConfigSection
from mmrl.core.errors import require


class RecipeConfig(ConfigSection):
    """`name`, and that recipe's own settings."""

    model_config = ConfigDict(extra="allow")

    name: str


class SourceConfig(ConfigSection):
    path: AnchoredPath | None = None
    """A file of rows."""
    recipe: RecipeConfig | None = None
    """In place of `path`: a recipe's `name` and its settings."""
    name: str = ""
    """For metrics. By default the file's stem or the recipe's name."""
    task: str | None = None
    """For a file's rows that name none, and for all of a recipe's."""
    task_options: dict[str, Any] = Field(default_factory=dict)
    """These override `tasks`."""
    weight: PositiveFloat = 1.0
    """Its share of the prompts, whatever its size."""
    weight_schedule: list[NonNegativeFloat] | None = Field(default=None, min_length=2)
    """Factors on `weight`, spread evenly over the stage and joined by lines."""
    holdout: float = Field(default=0.0, ge=0, lt=1)
    """The share of a training source that goes to evaluation."""
    holdout_seed: int = 0

    def weight_at(self, progress: float) -> float:
        factors = self.weight_schedule or [1.0, 1.0]
        before, past = divmod(progress * (len(factors) - 1), 1)
        left, right = (factors[min(int(before) + each, len(factors) - 1)] for each in (0, 1))
        return self.weight * (left + past * (right - left))

    @field_validator("recipe", mode="before")
    @classmethod
    def _allow_a_bare_name(cls, recipe: Any) -> Any:
        return {"name": recipe} if isinstance(recipe, str) else recipe

    @model_validator(mode="after")
    def _come_from_one_place(self) -> Self:
        if (self.path is None) == (self.recipe is None):
            raise ValueError("give either `path` or `recipe`")
        self.name = self.name or (self.recipe.name if self.recipe else Path(str(self.path)).stem)
        return self


def _as_sources(sources: Any) -> Any:
    listed = sources if isinstance(sources, list | tuple) else [] if sources is None else [sources]
    return [{"path": source} if isinstance(source, str | Path) else source for source in listed]


Sources = Annotated[list[SourceConfig], BeforeValidator(_as_sources)]


class CurriculumConfig(ConfigSection):
    signal: Literal["advantage", "error"] = "advantage"
    """`advantage` favours what is being learned, and `error` what is not yet solved."""
    temperature: PositiveFloat = 0.2
    """Lower follows the signal more closely."""
    smoothing: float = Field(default=0.8, ge=0, lt=1)
    """The share of a source's running mean that a step keeps."""


class DataConfig(ConfigSection):
    train: Sources = Field(min_length=1)
    """Sources to train on. A file's name will do for one."""
    eval: Sources = Field(default_factory=list)
    """Held-out sources, with the same keys."""
    curriculum: Annotated[CurriculumConfig | None, SWITCH] = None
    """Adapts the sources' weights to the rewards."""
    max_prompt_tokens: PositiveInt | None = None
    """A longer prompt is a bad row, and is never cut. By default what the model's context leaves."""
    max_bad_share: float = Field(default=0.2, ge=0, lt=1)
    """The share of a source's rows that may be bad before the run stops."""
    workers: NonNegativeInt | None = None
    """Threads that decode and resize; as many tokenise. By default a quarter of the cores, from 1 to 8."""
    prefetch_mb: NonNegativeInt = 512
    """Resized media that may wait for its step."""
    decode_timeout: PositiveFloat = 120.0
    """Seconds before a video's decoder is killed."""
    video_decoder: Literal["pyav", "decord"] = "pyav"

    @field_validator("eval")
    @classmethod
    def _hold_out_only_from_training(cls, sources: list[SourceConfig]) -> list[SourceConfig]:
        if any(source.holdout for source in sources):
            raise ValueError("`holdout` belongs on a source in data.train")
        return sources

    @field_validator("train")
    @classmethod
    def _always_leave_a_source(cls, sources: list[SourceConfig]) -> list[SourceConfig]:
        for schedule in (source.weight_schedule or [] for source in sources):
            for progress in (number / (len(schedule) - 1) for number in range(len(schedule))):
                if all(source.weight_at(progress) < 1e-9 * source.weight for source in sources):
                    raise ValueError(f"every `weight_schedule` is 0 at {progress:.0%} of the steps; keep one above 0")
        return sources

    @field_validator("video_decoder")
    @classmethod
    def _be_installed(cls, decoder: str) -> str:
        if decoder == "decord":
            require("decord", "this decoder")
        return decoder

    @field_validator("train", "eval")
    @classmethod
    def _tell_sources_apart(cls, sources: list[SourceConfig]) -> list[SourceConfig]:
        # Metrics go by name, so two sources must not share one.
        seen = set()
        for source in sources:
            stem, number = source.name, 1
            while source.name in seen:
                number += 1
                source.name = f"{stem}-{number}"
            seen.add(source.name)
        return sources
