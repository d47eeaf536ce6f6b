"""Lists the keys in which two configs differ."""

from collections.abc import Iterable, Iterator
from typing import Any

from mmrl.config.schema import Config


def differences(old: Config, new: Config) -> dict[str, tuple[Any, Any]]:
    """Returns the old and the new value under each dotted key that differs. A missing key has the value None."""
    before = single_values(old)
    now = single_values(new)
    return {key: (before.get(key), now.get(key)) for key in before | now if before.get(key) != now.get(key)}


def single_values(config: Config) -> dict[str, Any]:
    """Returns every value that is neither a list nor a mapping, by its dotted key."""
    return dict(_flatten(config.model_dump(mode="json"), ""))


def is_under(key: str, sections: Iterable[str]) -> bool:
    """Tells whether a dotted key is one of these, or lies below one."""
    return any(f"{key}.".startswith(f"{section}.") for section in sections)


def _flatten(value: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    if not isinstance(value, dict | list):
        yield prefix, value
        return
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield from _flatten(item, f"{prefix}.{key}" if prefix else str(key))
