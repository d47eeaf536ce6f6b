"""`mmrl list`: what a config can name, with a line on each."""

import inspect
from typing import Any

from mmrl.config.algorithm import PRESETS
from mmrl.config.loading import shipped_configs
from mmrl.core.registry import RECIPES, TASKS, Registry
from mmrl.core.section import Section


def listing(kind: str) -> str:
    if kind == "presets":
        entries = {name: _settings(preset) for name, preset in PRESETS.items()}
    elif kind == "configs":
        entries = {name: path.read_text(encoding="utf-8").lstrip("# ") for name, path in shipped_configs().items()}
    else:
        registry: Registry[Any] = TASKS if kind == "tasks" else RECIPES
        entries = {name: _summary(registry, name) for name in registry.names()}
    width = max(map(len, entries), default=0)
    lines = (f"  {name:<{width}}  {(text.splitlines() or [''])[0]}".rstrip() for name, text in entries.items())
    return "\n".join([kind.title(), *lines])


def _settings(preset: Any) -> str:
    parts = (key if isinstance(value, Section) else f"{key}: {value}" for key, value in preset.items())
    return ", ".join(parts) or "the defaults"


def _summary(registry: Registry[Any], name: str) -> str:
    try:
        item = registry.get(name)
    except Exception as error:  # one broken package should not hide the others
        return f"cannot be loaded: {type(error).__name__}: {error}"
    return getattr(inspect.getmodule(item), "__doc__", None) or item.__doc__ or ""
