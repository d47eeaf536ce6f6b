"""The `algorithm` section. Its parts combine freely, and a preset is only a set of defaults for them."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from mmrl.config.validation import SWITCH, ConfigSection
from mmrl.core.section import Section

Share = Annotated[float, Field(ge=0, le=1)]
PositiveShare = Annotated[float, Field(gt=0, le=1)]


class OverlongConfig(ConfigSection):
    """Holds the settings of DAPO's penalty for completions near the length limit."""

    share: PositiveShare = 0.2
    """The penalty grows from 0 over this last share of `rollout.max_new_tokens`."""
    penalty: PositiveFloat = 1.0
    """A completion that reaches the limit loses this much reward."""


class LengthBonusConfig(ConfigSection):
    """Holds the settings of Video-R1's bonus for right answers within a range of lengths."""

    bonus: PositiveFloat = 0.2
    """This is added to the reward, if the group has at least two right answers."""
    min_tokens: PositiveInt = 320
    """A shorter completion earns no bonus."""
    max_tokens: PositiveInt = 512
    """A longer completion earns no bonus."""

    @model_validator(mode="after")
    def _check_length_order(self) -> Self:
        if self.min_tokens > self.max_tokens:
            raise ValueError(f"min_tokens cannot be above max_tokens ({self.max_tokens})")
        return self


class LengthPenaltyConfig(ConfigSection):
    """Holds the settings of GRPO-lambda's penalty for long right answers in easy groups."""

    share: PositiveShare = 0.2
    """The penalty applies to this share of the step's groups, starting from the most accurate."""
    penalty: PositiveShare = 0.2
    """A right answer loses at most this much reward."""


class RefillConfig(ConfigSection):
    """Holds the settings of DAPO's dynamic sampling."""

    rounds: PositiveInt = 3
    """At most this many more batches are sampled to fill a step."""
    min_accuracy: Share = 0.0
    """A group with a lower mean accuracy is replaced too."""
    max_accuracy: Share = 1.0
    """A group with a higher mean accuracy is replaced too."""

    @model_validator(mode="after")
    def _check_accuracy_order(self) -> Self:
        if self.min_accuracy >= self.max_accuracy:
            raise ValueError(f"min_accuracy must be below max_accuracy ({self.max_accuracy:g})")
        return self


class ReplayConfig(ConfigSection):
    """Holds the settings of the replay buffer."""

    groups: PositiveInt = 4
    """This many earlier groups are added to each step."""
    capacity: PositiveInt = 64
    """The replay buffer holds this many groups."""
    max_age: PositiveInt = 8
    """A group leaves the buffer after this many steps."""


class TemporalConfig(ConfigSection):
    """Holds the settings of T-GRPO's bonus for using the order of a video's frames."""

    bonus: PositiveFloat = 0.3
    """Each right answer earns this much, if its group reaches the margin."""
    margin: PositiveFloat = 0.8
    """The accuracy on ordered frames must reach this multiple of the accuracy on shuffled frames."""


PresetName = Literal["grpo", "dapo", "dr_grpo", "gspo", "cispo", "sapo", "cpgd", "rloo", "reinforce_pp", "bnpo", "sft"]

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

# Each of these keys is read by one loss only.
_LOSS_OF_KEY = {"thought_dropout": "sft", "sapo_temperatures": "sapo", "drift_coef": "cpgd"}
_SFT_KEYS = {"name", "loss", "aggregation", "kl_coef", "entropy_coef", "updates_per_rollout", "thought_dropout"}


class AlgorithmConfig(ConfigSection):
    """Says how rewards become advantages, and advantages a loss."""

    name: PresetName = "grpo"
    """Picks a preset, which sets the defaults of the other keys. The defaults shown are those of `grpo`."""

    loss: Literal["clip", "cispo", "sapo", "cpgd", "sft"] = "clip"
    """Picks the surrogate loss. `clip` is PPO's, and `sft` is plain cross-entropy."""
    ratio: Literal["token", "sequence_mean", "sequence_sum"] = "token"
    """Each token has its own importance ratio, or shares the geometric mean or the product over its completion."""
    clip_low: Share = 0.2
    """The ratio is clipped from below at 1 minus this."""
    clip_high: NonNegativeFloat = 0.2
    """The ratio is clipped from above at 1 plus this."""
    sapo_temperatures: tuple[PositiveFloat, PositiveFloat] = (1.0, 1.05)
    """SAPO's gate uses the first temperature for positive advantages, and the second for the rest."""
    drift_coef: NonNegativeFloat = 0.001
    """Sets the weight of CPGD's drift term."""
    aggregation: Literal["token", "sequence", "constant"] = "token"
    """The loss is a mean over tokens, a mean of completions' means, or a sum over completions x `max_new_tokens`."""
    kl_coef: NonNegativeFloat = 0.0
    """Sets the weight of the KL term. The reference is the model as it was at the start of the stage."""
    entropy_coef: NonNegativeFloat = 0.0
    """Sets the weight of a bonus for each token's entropy."""
    high_entropy_share: PositiveShare = 1.0
    """The surrogate loss counts only this share of the tokens, those with the highest entropy."""
    mask_truncated: bool = False
    """Leaves completions that were cut off at the length limit out of the loss."""
    updates_per_rollout: PositiveInt = 1
    """The optimiser makes this many updates on each step's completions."""

    baseline: Literal["group", "leave_one_out", "batch"] = "group"
    """Picks the mean that is subtracted from a reward: that of its group, of the others in it, or of the step."""
    scale: Literal["group", "batch", "mean", "beta", "none"] = "group"
    """Picks what the centred reward is divided by. `group` and `batch` are the rewards' standard deviation."""
    difficulty_weights: bool = False
    """Multiplies advantages by exp(1 - the group's mean accuracy), so that hard groups weigh more."""

    overlong: Annotated[OverlongConfig | None, SWITCH] = None
    """Penalises completions near the length limit, as in DAPO."""
    length_bonus: Annotated[LengthBonusConfig | None, SWITCH] = None
    """Gives a bonus to right answers within a range of lengths."""
    length_penalty: Annotated[LengthPenaltyConfig | None, SWITCH] = None
    """Penalises long right answers in easy groups."""
    temporal: Annotated[TemporalConfig | None, SWITCH] = None
    """Samples each video with shuffled frames too, and gives a bonus where their order helps (T-GRPO)."""
    majority_vote: bool = False
    """Scores a row that has no `answer` against its group's most common answer."""

    refill: Annotated[RefillConfig | None, SWITCH] = None
    """Replaces flat groups, whose rewards are all equal, with new ones. This is DAPO's dynamic sampling."""
    replay: Annotated[ReplayConfig | None, SWITCH] = None
    """Trains again on groups from earlier steps."""
    inject_target: bool = False
    """Adds the task's ideal answer to a group that has no right answer."""
    thought_dropout: Share = 0.0
    """With `sft`, a completion's reasoning is emptied with this probability."""

    _advice = {
        **dict.fromkeys(["beta", "kl"], "did you mean 'kl_coef'?"),
        **dict.fromkeys(["epsilon", "epsilon_high", "clip", "clip_ratio"], "set 'clip_low' and 'clip_high'"),
        "loss_type": "did you mean 'name'? It picks a preset, whose 'loss' and 'aggregation' can also be set alone",
        "num_iterations": "did you mean 'updates_per_rollout'?",
        "scale_rewards": "did you mean 'scale'?",
        "top_entropy_quantile": "did you mean 'high_entropy_share'?",
    }

    @property
    def supervised(self) -> bool:
        """Tells whether the model imitates given completions instead of sampling its own."""
        return self.loss == "sft"

    @property
    def needs_every_token(self) -> bool:
        """Tells whether a completion with zero advantage still affects the gradient."""
        if self.kl_coef or self.entropy_coef or self.high_entropy_share < 1:
            return True
        is_off_policy = self.updates_per_rollout > 1 or self.replay is not None
        return self.loss == "cpgd" and is_off_policy

    def own_settings(self) -> dict[str, Any]:
        """Returns the settings that the user chose, without the preset's, which must give way if `name` changes."""
        settings = self.model_dump(include=self.model_fields_set | {"name"})
        # Python code may have edited a preset's part in place, which `model_fields_set` does not record.
        for key in type(self).model_fields:
            part = getattr(self, key)
            if isinstance(part, Section) and part != type(part)():
                settings[key] = part.model_dump()
        return settings

    @model_validator(mode="after")
    def _fill_in_the_preset(self) -> Self:
        for key, value in PRESETS[self.name].items():
            if key not in self.model_fields_set:
                # `setattr` would add the key to `model_fields_set`, and `own_settings` would take it for the user's.
                vars(self)[key] = value.model_copy() if isinstance(value, Section) else value
        return self

    @model_validator(mode="after")
    def _refuse_unused_keys(self) -> Self:
        for key, field in type(self).model_fields.items():
            if not self._loss_reads(key) and getattr(self, key) != field.default:
                raise ValueError(f"`{key}` has no effect with the loss {self.loss}; remove it")
        return self

    @model_validator(mode="after")
    def _check_scale_fits_baseline(self) -> Self:
        if self.baseline == "batch" and self.scale not in ("batch", "none"):
            raise ValueError(
                f"with `baseline: batch`, `scale: {self.scale}` can divide a group's advantages by almost 0; "
                "set `scale` to batch or none"
            )
        return self

    def _loss_reads(self, key: str) -> bool:
        if key in _LOSS_OF_KEY:
            return _LOSS_OF_KEY[key] == self.loss
        if self.supervised:
            return key in _SFT_KEYS
        return True
