"""The default of `rollout.group_size`, which under the preset `explore` follows the length of the completions.

A group shares its prompt, and equal completions are computed once. So with short answers a large group costs little
more than a small one, and it still holds the answers that the model has nearly stopped giving.
"""

from mmrl.config.rollout import RolloutConfig
from mmrl.config.schema import Config
from mmrl.config.stages import stages_of

_TOKENS_OF_A_GROUP = 256
_LARGEST_GROUP = 64


def fill_in_group_sizes(config: Config) -> None:
    """Writes the default at the top level and into each stage that needs another, unless the user has set a size."""
    if "group_size" in config.rollout.model_fields_set:
        return
    config.rollout.group_size = _default_size(config)
    for overrides, stage in zip(config.stages, stages_of(config), strict=False):
        size = _default_size(stage.config)
        if size != config.rollout.group_size and not stage.config.algorithm.supervised:
            overrides.rollout.setdefault("group_size", size)


def _default_size(config: Config) -> int:
    usual = RolloutConfig().group_size
    if config.algorithm.name != "explore":
        return usual
    return min(max(usual, _TOKENS_OF_A_GROUP // config.rollout.max_new_tokens), _LARGEST_GROUP)
