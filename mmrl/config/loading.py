"""From a path, a name, a dict or a Config to a checked Config with nothing left to infer."""

import copy
import importlib.resources
import inspect
import os
import typing
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import create_model

from mmrl.config.algorithm import without_preset
from mmrl.config.data import DataConfig, RecipeConfig
from mmrl.config.schema import STAGE_KEYS, Config, StageConfig
from mmrl.config.stages import stages_of
from mmrl.config.validation import AnchoredPath, anchored, validate, validate_given
from mmrl.config.yaml_text import parse_yaml
from mmrl.core.errors import UserError, located, suggestion
from mmrl.core.registry import RECIPES, TASKS, Recipe, load_plugin
from mmrl.core.section import Section

ConfigLike = str | os.PathLike[str] | Mapping[str, Any] | Config


def shipped_configs() -> dict[str, Path]:
    folder = Path(str(importlib.resources.files("mmrl.configs")))
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def load_config(config: ConfigLike, overrides: Sequence[str] = ()) -> Config:
    """Each of `overrides` is as on the command line: "train.steps=10"."""
    if isinstance(overrides, str | Mapping):
        raise UserError('overrides are a list of texts, as in ["train.steps=10"]')
    values, file = read_values(config)
    if "algorithm" in values:
        values["algorithm"] = without_preset(values["algorithm"])
    for override in overrides:
        apply_override(values, override)
    try:
        resolved = _resolved(values, file.stem if file else "run")
    except UserError as error:
        lines = [f"{file.name}: {line}" if file else line for line in str(error).splitlines()]
        raise UserError("\n".join(lines)) from error.__cause__
    for override in overrides:
        _refuse_if_hidden(override, resolved.stages)
    return resolved


def _refuse_if_hidden(override: str, stages: Sequence[StageConfig]) -> None:
    section, key, *_ = *override.partition("=")[0].split("."), ""
    if stages and section in (*STAGE_KEYS, "algorithm") and all(key in getattr(each, section) for each in stages):
        example = f"stages.{len(stages) - 1}.{override}"
        raise UserError(f"{override} has no effect, since every stage sets its own; name a stage, as in {example}")


def _resolved(values: dict[str, Any], name: str) -> Config:
    config = validate(Config, _with_training_data(values))
    config.output = config.output or anchored(Path("runs", name))
    if config.train.learning_rate is None:
        config.train.learning_rate = 2e-5 if config.model.lora else 1e-6
    if lora := config.model.lora:
        lora.alpha = lora.alpha or 2.0 * lora.rank
    _resolve_stages(config)
    _check_against_plugins(config)
    return config


def _with_training_data(values: dict[str, Any]) -> dict[str, Any]:
    """If every stage has its own, the top needs none."""
    stages, data = values.get("stages"), values.get("data") or {}
    if not stages or not isinstance(stages, list) or not isinstance(data, dict) or "train" in data:
        return values
    for number, stage in enumerate(stages):
        if not (own := validate(StageConfig, stage, f"stages.{number}").data.get("train")):
            raise UserError(f"stages.{number}.data.train: this is required, since there is no data.train at the top")
        validate(DataConfig, {"train": own}, f"stages.{number}.data")
    return values | {"data": data | {"train": own}}


def _resolve_stages(config: Config) -> None:
    """Writes back each stage's own keys as they were understood, with paths made absolute."""
    for given, stage in zip(config.stages, stages_of(config), strict=False):
        with located(f"stages.{stage.number}"):
            _check_against_plugins(stage.config)
        if stage.config.train.learning_rate is None:
            given.train["learning_rate"] = stage.config.train.learning_rate = config.train.learning_rate
        for section in "data", "rollout", "algorithm", "train":
            setattr(given, section, getattr(stage.config, section).model_dump(include=set(getattr(given, section))))


def read_values(given: ConfigLike) -> tuple[dict[str, Any], Path | None]:
    """The unchecked settings, and the file that they came from."""
    if isinstance(given, Config):
        return given.model_dump() | {"algorithm": given.algorithm.own_settings()}, None
    if isinstance(given, Mapping):
        return copy.deepcopy(dict(given)), None
    path, shipped = Path(given), shipped_configs()
    if path.is_file():
        folder = anchored(path).parent
    elif str(given) in shipped:
        path, folder = shipped[str(given)], None  # its paths are the user's, so they count from where the user is
    else:
        raise UserError(f"{given} is neither a file nor a shipped config; {suggestion(str(given), shipped)}")
    with located(str(given)):
        values = parse_yaml(path.read_bytes(), folder)
        if not isinstance(values, dict):
            raise UserError("a config is a YAML mapping with at least `model.name` and `data.train`")
    return values, path


def apply_override(values: dict[str, Any], override: str) -> None:
    """Applies `section.key=value`. A number picks an item of a list, and the value is YAML."""
    dotted, equals, text = override.partition("=")
    keys = dotted.split(".")
    if not equals or not all(keys):
        raise UserError(f"{override!r} is not an override; write key=value, as in train.steps=10")
    with located(override):
        node: Any = values
        for key in keys[:-1]:
            slot = _slot(node, key)
            child = node[slot] if isinstance(node, list) else node.get(slot)
            node[slot] = {} if child is None else copy.copy(child)  # a YAML alias may share it with another key
            node = node[slot]
        node[_slot(node, keys[-1])] = parse_yaml(text)


def _slot(node: Any, key: str) -> Any:
    if isinstance(node, dict):
        return key
    if not isinstance(node, list):
        raise UserError(f"{node!r} is a single value, so it has no {key!r}")
    if not key.isdecimal() or int(key) >= len(node):
        raise UserError(f"{key!r} should be the number of an item in a list of {len(node)}, counted from 0")
    return int(key)


def check_tasks(plugins: Sequence[str], tasks: Mapping[str, Mapping[str, Any]]) -> None:
    with located("plugins"):
        for plugin in plugins:
            load_plugin(plugin)
    for name, options in tasks.items():
        with located("tasks"):
            task = TASKS.get(name)
        validate_given(task.Options, options, f"tasks.{name}")


def _check_against_plugins(config: Config) -> None:
    check_tasks(config.plugins, config.tasks)
    for split, sources in [("train", config.data.train), ("eval", config.data.eval)]:
        for number, source in enumerate(sources):
            place = f"data.{split}.{number}"
            if source.task:
                with located(f"{place}.task"):
                    task = TASKS.get(source.task)
                options = config.tasks.get(source.task, {}) | source.task_options
                validate_given(task.Options, options, f"{place}.task_options")
            if source.recipe:
                source.recipe = resolve_recipe(source.recipe, f"{place}.recipe", source.task)


def resolve_recipe(recipe: RecipeConfig, place: str, task: str | None = None) -> RecipeConfig:
    """Checks the settings against the recipe function's signature, and fills in its defaults.

    A recipe that can make several tasks makes its source's `task`, if that is one of them.
    """
    with located(place):
        function = RECIPES.get(recipe.name)
    given, settings = dict(recipe.model_extra or {}), recipe_settings(function)
    if task and "task" in settings.model_fields and "task" not in given:
        offered = typing.get_args(settings.model_fields["task"].annotation)
        given |= {"task": task} if task in offered or str in offered else {}
    return RecipeConfig(name=recipe.name, **dict(validate(settings, given, place)))


def recipe_settings(function: Recipe) -> type[Section]:
    hints = typing.get_type_hints(function, include_extras=True)
    paths: dict[Any, Any] = {Path: AnchoredPath, Path | None: AnchoredPath | None}
    fields: dict[str, Any] = {}
    for name, parameter in inspect.signature(function).parameters.items():
        hint = hints.get(name, Any)
        fields[name] = paths.get(hint, hint), ... if parameter.default is parameter.empty else parameter.default
    return create_model("Settings", __base__=Section, **fields)
