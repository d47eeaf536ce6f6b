"""Finds tasks and recipes: registered by a decorator, or installed with an entry point."""

import hashlib
import importlib
import importlib.metadata
import importlib.util
import sys
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Generic, TypeVar

from mmrl.core.errors import UserError, suggestion
from mmrl.core.sample import LeftOut, Sample
from mmrl.core.task import Task

Recipe = Callable[..., Iterable[Sample | LeftOut | UserError]]
_Item = TypeVar("_Item")
_TaskClass = TypeVar("_TaskClass", bound=type[Task])
_Recipe = TypeVar("_Recipe", bound=Recipe)


class Registry(Generic[_Item]):
    def __init__(self, kind: str) -> None:
        self._kind = kind
        self.loaded: dict[str, _Item] = {}

    def names(self) -> list[str]:
        return sorted({*self.loaded, *self._installed().names})

    def get(self, name: str) -> _Item:
        if name not in self.loaded:
            if name not in (installed := self._installed()).names:
                raise UserError(
                    f"unknown {self._kind} {name!r}; {suggestion(name, self.names())} "
                    f"(for a {self._kind} of your own, list its file under `plugins`)"
                )
            self.loaded[name] = installed[name].load()
        return self.loaded[name]

    def _installed(self) -> importlib.metadata.EntryPoints:
        return importlib.metadata.entry_points(group=f"mmrl.{self._kind}s")


TASKS = Registry[type[Task]]("task")
RECIPES = Registry[Recipe]("recipe")


def register_task(name: str) -> Callable[[_TaskClass], _TaskClass]:
    """Registers a Task subclass. A later class of the same name replaces it, so a notebook cell can be run again."""
    if not isinstance(name, str):
        raise UserError('register_task needs a name, as in @register_task("colour")')

    def register(task: _TaskClass) -> _TaskClass:
        if not (isinstance(task, type) and issubclass(task, Task)) or task.verify is Task.verify:
            raise UserError(f"task {name!r} must subclass mmrl.Task and define verify(self, answer, sample, context)")
        TASKS.loaded[name] = task
        return task

    return register


def register_recipe(name: str) -> Callable[[_Recipe], _Recipe]:
    """Registers a function that yields samples. Its annotated parameters are the recipe's settings."""

    def register(recipe: _Recipe) -> _Recipe:
        RECIPES.loaded[name] = recipe
        return recipe

    return register


def load_plugin(plugin: str) -> None:
    """Runs a Python file, or imports a module by name."""
    is_file = plugin.endswith(".py")
    if is_file and not Path(plugin).is_file():
        raise UserError(f"there is no file {plugin}")
    try:
        if is_file:
            _run_file(Path(plugin))
        else:
            importlib.import_module(plugin)
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == plugin]
        place = f"{plugin}, line {lines[-1]}" if lines else plugin
        raise UserError(f"{place}: {type(error).__name__}: {error}") from error


PLUGIN_MODULE_PREFIX = "_mmrl_plugin_"


def _run_file(path: Path) -> None:
    # A name of its own, so that a plugin called json.py shadows nothing.
    name = PLUGIN_MODULE_PREFIX + hashlib.sha256(bytes(path)).hexdigest()[:12]
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # for helpers beside it
    spec.loader.exec_module(module)
