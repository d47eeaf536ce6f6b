"""Typed sections whose errors name the key and the mend."""

import os
import reprlib
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError
from pydantic_core import ErrorDetails

from mmrl.core.errors import UserError
from mmrl.core.section import Section

_Model = TypeVar("_Model", bound=BaseModel)


class FileText(str):
    """A string that remembers the folder of the file it came from, in case it turns out to be a path."""

    folder: Path


def anchored(path: Any) -> Any:
    """Makes a path absolute: from its file's folder if it came from a file, else from the working directory."""
    if not isinstance(path, str | Path):
        return path
    return Path(os.path.abspath(getattr(path, "folder", Path()) / Path(str(path).replace("\\", "/")).expanduser()))


AnchoredPath = Annotated[Path, BeforeValidator(anchored)]
SWITCH = BeforeValidator(lambda given: {} if given is True else None if given is False else given)


class ConfigSection(Section):
    model_config = ConfigDict(use_attribute_docstrings=True)


def validate(model: type[_Model], values: Any, place: str = "") -> _Model:
    try:
        return model.model_validate(values)
    except ValidationError as error:
        raise _user_error(error.errors(), place) from None


def validate_given(model: type[BaseModel], values: Any, place: str) -> None:
    """Checks the keys that are there, when required ones may yet come from elsewhere."""
    try:
        model.model_validate(values)
    except ValidationError as error:
        if errors := [each for each in error.errors() if each["type"] != "missing"]:
            raise _user_error(errors, place) from None


def _user_error(errors: list[ErrorDetails], place: str) -> UserError:
    return UserError("\n".join(dict.fromkeys(_describe(each, place) for each in errors)))


def _describe(error: ErrorDetails, place: str) -> str:
    keys = [place, *error["loc"]] if place else list(error["loc"])
    match error["type"]:
        case "unknown_key":
            keys.append(error["ctx"]["key"])
            problem = error["msg"]
        case "missing":
            problem = "this is required"
        case "value_error":
            problem = str(error["ctx"]["error"])
        case "model_type" | "dict_type":
            problem = f"should be a mapping of keys to values, not {reprlib.repr(error['input'])}"
        case _:
            problem = f"{error['msg'].removeprefix('Input ')}, not {reprlib.repr(error['input'])}"
    return f"{'.'.join(map(str, keys))}: {problem}" if keys else problem
