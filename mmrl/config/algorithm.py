"""The `algorithm` section: parts that combine freely, and presets that are only their defaults."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from mmrl.config.validation import SWITCH, ConfigSection
from mmrl.core.section import Section

Share = Annotated[float, Field(ge=0, le=1)]
PositiveShare = Annotated[float, Field(gt=0, le=1)]


class OverlongConfig(ConfigSection):
    share: PositiveShare = 0.2
    """Of `rollout.max_new_tokens`, over which the penalty grows."""
    penalty: PositiveFloat = 1.0


class LengthBonusConfig(ConfigSection):
    bonus: PositiveFloat = 0.2
    min_tokens: PositiveInt = 320
    max_tokens: PositiveInt = 512

    @model_validator(mode="after")
    def _order_the_lengths(self) -> Self:
        if self.min_tokens > self.max_tokens:
            raise ValueError(f"min_tokens cannot be above max_tokens ({self.max_tokens})")
        return self


class LengthPenaltyConfig(ConfigSection):
    share: PositiveShare = 0.2
    """Of the step's groups, from the most accurate down."""
    penalty: PositiveShare = 0.2


class RefillConfig(ConfigSection):
    rounds: PositiveInt = 3
    """Batches sampled after the first."""
    min_accuracy: Share = 0.0
    max_accuracy: Share = 1.0

    @model_validator(mode="after")
    def _leave_a_band(self) -> Self:
        if self.min_accuracy >= self.max_accuracy:
            raise ValueError(f"min_accuracy must be below max_accuracy ({self.max_accuracy:g})")
        return self


class ReplayConfig(ConfigSection):
    groups: PositiveInt = 4
    """Added to each step."""
    capacity: PositiveInt = 64
    """Groups kept."""
    max_age: PositiveInt = 8
    """In steps."""


class TemporalConfig(ConfigSection):
    bonus: PositiveFloat = 0.3
    margin: PositiveFloat = 0.8
    """Times the accuracy on shuffled frames, which ordered frames must reach."""


# Clips and gates act only once the weights have moved, so the methods that are about them take a second update.
_OFF_POLICY = {"updates_per_rollout": 2}
PRESETS: Mapping[str, Mapping[str, Any]] = {
    "grpo": {},
    "dapo": {"clip_high": 0.28, "refill": RefillConfig(), "overlong": OverlongConfig(), **_OFF_POLICY},
    "dr_grpo": {"scale": "none", "aggregation": "constant"},
    "gspo": {"ratio": "sequence_mean", "aggregation": "sequence", "clip_low": 3e-4, "clip_high": 4e-4, **_OFF_POLICY},
    "cispo": {"loss": "cispo", "clip_low": 1.0, "clip_high": 4.0, **_OFF_POLICY},
    "sapo": {"loss": "sapo", "aggregation": "sequence", **_OFF_POLICY},
    "cpgd": {"loss": "cpgd", **_OFF_POLICY},
    "rloo": {"baseline": "leave_one_out", "scale": "none", "ratio": "sequence_sum", "aggregation": "sequence"},
    "reinforce_pp": {"baseline": "batch", "scale": "batch"},
    "bnpo": {"scale": "beta"},
    "sft": {"loss": "sft"},
}
_ONLY_FOR_LOSS = {"thought_dropout": "sft", "sapo_temperatures": "sapo", "drift_coef": "cpgd"}
_ALSO_FOR_SFT = {"name", "loss", "aggregation", "kl_coef", "entropy_coef", "updates_per_rollout", "thought_dropout"}


class AlgorithmConfig(ConfigSection):
    name: Literal["grpo", "dapo", "dr_grpo", "gspo", "cispo", "sapo", "cpgd", "rloo", "reinforce_pp", "bnpo", "sft"] = (
        "grpo"
    )
    """A preset, which sets the defaults of the other keys. Those shown are `grpo`'s."""

    loss: Literal["clip", "cispo", "sapo", "cpgd", "sft"] = "clip"
    """The surrogate."""
    ratio: Literal["token", "sequence_mean", "sequence_sum"] = "token"
    """For each token, or one for the completion."""
    clip_low: Share = 0.2
    """The ratio's floor is 1 minus this."""
    clip_high: NonNegativeFloat = 0.2
    """The ratio's ceiling is 1 plus this."""
    sapo_temperatures: tuple[PositiveFloat, PositiveFloat] = (1.0, 1.05)
    """For positive advantages, and for the rest."""
    drift_coef: NonNegativeFloat = 0.001
    """Weight of CPGD's drift term."""
    aggregation: Literal["token", "sequence", "constant"] = "token"
    """What the loss is a mean over."""
    kl_coef: NonNegativeFloat = 0.0
    """Weight of the KL term, against the model at the stage's start."""
    entropy_coef: NonNegativeFloat = 0.0
    """Weight of a bonus for each token's entropy."""
    high_entropy_share: PositiveShare = 1.0
    """The surrogate counts only on this share of the tokens, those of most entropy."""
    mask_truncated: bool = False
    """Completions that were cut off carry no loss."""
    updates_per_rollout: PositiveInt = 1

    baseline: Literal["group", "leave_one_out", "batch"] = "group"
    """What is taken from a reward."""
    scale: Literal["group", "batch", "mean", "beta", "none"] = "group"
    """What that is divided by."""
    difficulty_weights: bool = False
    """Weigh hard groups more."""

    overlong: Annotated[OverlongConfig | None, SWITCH] = None
    """A penalty near the length limit."""
    length_bonus: Annotated[LengthBonusConfig | None, SWITCH] = None
    """For right answers within a range of lengths."""
    length_penalty: Annotated[LengthPenaltyConfig | None, SWITCH] = None
    """For long right answers in easy groups."""
    temporal: Annotated[TemporalConfig | None, SWITCH] = None
    """A bonus where a video's order helps."""
    majority_vote: bool = False
    """Score a row without an `answer` against its group's most common one."""

    refill: Annotated[RefillConfig | None, SWITCH] = None
    """Replace flat groups with new ones."""
    replay: Annotated[ReplayConfig | None, SWITCH] = None
    """Train again on earlier groups."""
    inject_target: bool = False
    """Add the task's target to a group with no right answer."""
    thought_dropout: Share = 0.0
    """In `sft`, the chance that a completion's reasoning is emptied."""

    _advice = {
        **dict.fromkeys(["beta", "kl"], "did you mean 'kl_coef'?"),
        **dict.fromkeys(["epsilon", "epsilon_high", "clip", "clip_ratio"], "set 'clip_low' and 'clip_high'"),
        "loss_type": "did you mean 'name'? The parts of a preset are 'loss' and 'aggregation'",
        "num_iterations": "did you mean 'updates_per_rollout'?",
        "scale_rewards": "did you mean 'scale'?",
        "top_entropy_quantile": "did you mean 'high_entropy_share'?",
    }

    @property
    def supervised(self) -> bool:
        return self.loss == "sft"

    @property
    def needs_every_token(self) -> bool:
        """Whether a completion with no advantage still bears on the gradient."""
        drifts = self.loss == "cpgd" and (self.updates_per_rollout > 1 or self.replay)
        return bool(self.kl_coef or self.entropy_coef or self.high_entropy_share < 1 or drifts)

    def own_settings(self) -> dict[str, Any]:
        """Without the preset's, which must give way if `name` changes."""
        return self.model_dump(include=self.model_fields_set | {"name"}) | {
            key: getattr(self, key).model_dump()
            for key in type(self).model_fields
            if isinstance(part := getattr(self, key), Section) and part != type(part)()
        }

    @model_validator(mode="after")
    def _fill_in_the_preset(self) -> Self:
        for key, value in PRESETS[self.name].items():
            if key not in self.model_fields_set:  # and it stays out, so that `own_settings` can tell
                vars(self)[key] = value.model_copy() if isinstance(value, Section) else value
        for key, field in type(self).model_fields.items():
            is_idle = _ONLY_FOR_LOSS.get(key, self.loss) != self.loss or (self.supervised and key not in _ALSO_FOR_SFT)
            if is_idle and getattr(self, key) != field.default:
                raise ValueError(f"`{key}` has no effect with the loss {self.loss}; remove it")
        if self.baseline == "batch" and self.scale not in ("batch", "none"):
            raise ValueError(
                f"`scale: {self.scale}` can be 0 where `baseline: batch` is not; set `scale` to batch or none"
            )
        return self


def without_preset(section: Any) -> Any:
    """A run's resolved section names every key, so that it would hide any other preset."""
    if not isinstance(section, dict) or section.keys() != AlgorithmConfig.model_fields.keys():
        return section
    if not isinstance(section["name"], str) or section["name"] not in PRESETS:
        return section
    preset = AlgorithmConfig.model_validate({"name": section["name"]}).model_dump(mode="json")
    return {key: value for key, value in section.items() if key == "name" or value != preset[key]}
