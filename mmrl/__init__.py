"""Reinforcement learning on verifiable rewards for vision-language models.

The names in `__all__` are the public API. Importing this package does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mmrl.callback import Callback
from mmrl.config.loading import load_config
from mmrl.config.schema import Config
from mmrl.data.files import Row, read_rows, read_text
from mmrl.errors import UserError
from mmrl.frame import Frame
from mmrl.group import Completion, Context, Group, Score
from mmrl.registry import register_recipe, register_task
from mmrl.sample import LeftOut, Message, Sample, Video
from mmrl.task import Task

if TYPE_CHECKING:
    from mmrl.training.evaluation import evaluate
    from mmrl.training.trainer import Trainer, train

__all__ = [
    "Callback",
    "Completion",
    "Config",
    "Context",
    "Frame",
    "Group",
    "LeftOut",
    "Message",
    "Row",
    "Sample",
    "Score",
    "Task",
    "Trainer",
    "UserError",
    "Video",
    "evaluate",
    "load_config",
    "read_rows",
    "read_text",
    "register_recipe",
    "register_task",
    "train",
]
_NEED_TORCH = {"Trainer": "trainer", "train": "trainer", "evaluate": "evaluation"}


def __getattr__(name: str) -> Any:
    if name in _NEED_TORCH:
        return getattr(import_module(f"mmrl.training.{_NEED_TORCH[name]}"), name)
    raise AttributeError(f"module 'mmrl' has no attribute {name!r}")
