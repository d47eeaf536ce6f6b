"""What programs rely on stays as it was released: names, the order of arguments, keys, flags and defaults."""

import dataclasses
import functools
import importlib.metadata
import inspect
import typing
from pathlib import Path

import typer
from pydantic import BaseModel

import mmrl
import mmrl.testing
import mmrl_rewards
from mmrl.cli.main import app
from mmrl.config.algorithm import PRESETS
from mmrl.config.loading import shipped_configs


def of_function(name, function):
    yield name
    given = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    for place, each in enumerate(given):
        default = "" if each.default is each.empty else f" = {each.default!r}"
        yield f"{name}({place if each.kind is each.POSITIONAL_OR_KEYWORD else '*'}: {each.name}{default})"


def of_class(name, kind):
    has_arguments = dataclasses.is_dataclass(kind) or {"__init__", "__new__"} & vars(kind).keys()
    yield from of_function(name, kind) if has_arguments else [name]
    for member in (each for each in vars(kind) if not each.startswith(("_", "model_"))):
        value = getattr(kind, member)
        if isinstance(value, property | functools.cached_property):
            yield f"{name}.{member}"
        elif inspect.isroutine(value):
            yield from of_function(f"{name}.{member}", value)


def leaves(hint):
    if typing.get_origin(hint) is typing.Literal:
        return [repr(each) for each in typing.get_args(hint)]
    return [leaf for each in typing.get_args(hint) for leaf in leaves(each)] or [hint]


def of_section(name, section):
    for key, field in section.model_fields.items():
        has_default = not field.is_required() and not field.default_factory
        yield f"{name}.{key}" + f" = {field.default!r}" * has_default
        for leaf in leaves(field.annotation):
            if isinstance(leaf, str):
                yield f"{name}.{key} takes {leaf}"
            elif isinstance(leaf, type) and issubclass(leaf, BaseModel):
                yield from of_section(f"{name}.{key}", leaf)


def surface():
    for module in mmrl, mmrl.testing, mmrl_rewards:
        for name in module.__all__:
            value = getattr(module, name)
            yield from (of_class if isinstance(value, type) else of_function)(f"{module.__name__}.{name}", value)
    yield from of_section("config", mmrl.Config)
    for entry in importlib.metadata.distribution("mmrl").entry_points:
        if entry.group == "mmrl.tasks":
            yield f"task {entry.name} is {entry.value}"
            yield from of_section(f"task {entry.name}", entry.load().Options)
        elif entry.group == "mmrl.recipes":
            yield from of_function(f"recipe {entry.value}", entry.load())
    for name, preset in PRESETS.items():
        yield from (f"preset {name}: {key} = {isinstance(v, BaseModel) or v!r}" for key, v in preset.items())
    yield from (f"shipped config {name}" for name in shipped_configs())
    for name, command in typer.main.get_command(app).commands.items():
        yield f"command {name}"
        yield from (f"command {name} {flag}" for each in command.params for flag in each.opts if flag.startswith("-"))


def test_nothing_released_has_changed_and_nothing_is_public_by_accident():
    released, now = set(Path(__file__).with_name("surface.txt").read_text().splitlines()), set(surface())
    assert sorted(released - now) == [], "programs rely on these"
    assert sorted(now - released) == [], "make these private, or add them to surface.txt"
