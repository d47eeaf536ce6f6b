"""Turns a plugin function's parameters into typed settings."""

import inspect
import typing
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

from pydantic import BaseModel, create_model

from mmrl.core.section import Section


def settings_model(
    function: Callable[..., Any], skip: int = 0, replacements: Mapping[Any, Any] | None = None
) -> type[Section]:
    """Returns a section with one key for each parameter after the first `skip`. `replacements` swaps type hints."""
    hints = typing.get_type_hints(function, include_extras=True)
    fields: dict[str, Any] = {}
    for parameter in list(inspect.signature(function).parameters.values())[skip:]:
        hint = hints.get(parameter.name, Any)
        default = ... if parameter.default is parameter.empty else parameter.default  # To pydantic, `...` is required.
        fields[parameter.name] = (replacements.get(hint, hint) if replacements else hint, default)
    return create_model("Settings", __base__=Section, __module__=function.__module__, **fields)


@lru_cache(maxsize=256)
def function_settings(function: Callable[..., Any], skip: int) -> type[BaseModel]:
    """Returns the settings of a reward function, an advantage or a loss, whose first `skip` parameters mmrl fills.

    A function may also take them all as one pydantic model, in a parameter called `settings`.
    """
    model = settings_model(function, skip)
    if list(model.model_fields) == ["settings"]:
        hint = model.model_fields["settings"].annotation
        if isinstance(hint, type) and issubclass(hint, BaseModel):
            return hint
    return model


def keyword_arguments(function: Callable[..., Any], skip: int, values: Mapping[str, Any]) -> dict[str, Any]:
    """Checks a function's settings, and returns them as it takes them. Raises pydantic's ValidationError."""
    model = function_settings(function, skip)
    settings = model.model_validate(dict(values))
    takes_one_model = "settings" in inspect.signature(function).parameters and "settings" not in model.model_fields
    return {"settings": settings} if takes_one_model else dict(iter(settings))
