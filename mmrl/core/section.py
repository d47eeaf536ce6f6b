"""The base class of typed settings, which config sections and task options share."""

import typing
from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, model_validator
from pydantic_core import PydanticCustomError

from mmrl.core.errors import suggestion

# Task options are stored as they were written, in runs and in rows, so true stays 1 there. A plugin may mean it as 1.
_STRICT_MODULES = ("mmrl.config.", "mmrl_recipes.")
_COUNTS_OF_ONE = ("keep_best", "keep_last")  # true can only mean 1 here


class Section(BaseModel):
    """A set of typed settings that refuses an unknown key, and suggests the key that was meant."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, protected_namespaces=())

    # Maps keys that users bring from other trainers to what they should write instead.
    _advice: ClassVar[Mapping[str, str]] = {}

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, values: Any) -> Any:
        if not isinstance(values, Mapping) or cls.model_config["extra"] != "forbid":
            return values
        problems = {key: f"unknown key; {cls._advice_on(str(key))}" for key in values if key not in cls.model_fields}
        _refuse_keys(problems)
        return values

    @model_validator(mode="before")
    @classmethod
    def _refuse_true_for_a_number(cls, values: Any) -> Any:
        """Pydantic would read it as 1. False stays allowed, since it turns a setting off just as 0 does."""
        if not isinstance(values, Mapping) or not cls.__module__.startswith(_STRICT_MODULES):
            return values
        problems = {}
        for key, value in values.items():
            holds_true = value is True or (isinstance(value, list) and any(item is True for item in value))
            field = cls.model_fields.get(key) if holds_true and key not in _COUNTS_OF_ONE else None
            if field and _is_numeric(field.annotation):
                problems[key] = "should be a number, not true"
        _refuse_keys(problems)
        return values

    @classmethod
    def _advice_on(cls, key: str) -> str:
        return cls._advice.get(key) or suggestion(key, cls.model_fields)


def _refuse_keys(problems: Mapping[Any, str]) -> None:
    """Raises one error for all these keys. Its message is about the first, for a reader who shows only one."""
    if problems:
        key, problem = next(iter(problems.items()))
        raise PydanticCustomError("bad_keys", "{problem}", {"key": key, "problem": problem, "problems": problems})


def _is_numeric(annotation: Any) -> bool:
    """Tells whether a type takes numbers, and neither true nor just anything."""
    kinds = _kinds_of(annotation)
    return bool(kinds & {int, float}) and not kinds & {bool, Any}


def _kinds_of(annotation: Any) -> set[Any]:
    arguments = typing.get_args(annotation)
    origin = typing.get_origin(annotation)
    if origin is typing.Literal:
        return {type(choice) for choice in arguments}
    if origin is typing.Annotated:
        return _kinds_of(arguments[0])
    if not arguments:
        return {annotation}
    return {kind for argument in arguments for kind in _kinds_of(argument)}
