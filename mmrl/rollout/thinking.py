"""Decides when a task turns the chat template's own thinking on."""

from typing import Any

from mmrl.config.schema import Config
from mmrl.models.family import Family


def tasks_set_thinking(family: Family, config: Config) -> bool:
    """Tells whether each task sets the template's `enable_thinking`, which the config may instead set for all."""
    return config.data.prompt_version >= 3 and family.has_thinking_switch and family.limits.enable_thinking is None


def asks_template_to_think(options: Any) -> bool:
    """A task that asks for a <thinking> block does not mean the template's own <think> block."""
    return bool(options.thinking) and options.think_tag != "thinking"
