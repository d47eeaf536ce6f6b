"""The base class of typed settings, which config sections and task options share."""

from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, model_validator
from pydantic_core import PydanticCustomError

from mmrl.core.errors import suggestion


class Section(BaseModel):
    """A set of typed settings that refuses an unknown key, and suggests the key that was meant."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, protected_namespaces=())

    # Maps keys that users bring from other trainers to what they should write instead.
    _advice: ClassVar[Mapping[str, str]] = {}

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, values: Any) -> Any:
        if isinstance(values, Mapping) and cls.model_config["extra"] == "forbid":
            for key in values:
                if key not in cls.model_fields:
                    advice = cls._advice.get(key) or suggestion(str(key), cls.model_fields)
                    raise PydanticCustomError("unknown_key", "unknown key; {advice}", {"key": key, "advice": advice})
        return values
