"""Reads YAML as people mean it: `1e-6` is a number, and a repeated key is a mistake."""

import re
from pathlib import Path
from typing import Any

import yaml

from mmrl.config.validation import FileText
from mmrl.core.errors import UserError

_MOST_VALUES = 100_000
_NUMBER_TAGS = "tag:yaml.org,2002:int", "tag:yaml.org,2002:float"


class _Loader(yaml.SafeLoader):
    folder: Path | None = None

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value!r} is set twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)

    def construct_text(self, node: yaml.ScalarNode) -> str:
        if self.folder is None:
            return str(node.value)
        text = FileText(node.value)
        text.folder = self.folder
        return text


# Numbers follow YAML 1.2. Under 1.1, `1e-6` is text, `010` is 8 and `1:30` is 90.
_Loader.yaml_implicit_resolvers = {
    first: [each for each in resolvers if each[0] not in (*_NUMBER_TAGS, "tag:yaml.org,2002:timestamp")]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
for _tag, _pattern in zip(
    _NUMBER_TAGS,
    [r"[-+]?(0|[1-9][0-9_]*)$", r"[-+]?((\d+\.\d*|\.\d+)([eE][-+]?\d+)?|\d+[eE][-+]?\d+)$"],
    strict=True,
):
    _Loader.add_implicit_resolver(_tag, re.compile(_pattern), list("-+.0123456789"))
_Loader.add_constructor("tag:yaml.org,2002:str", _Loader.construct_text)


def parse_yaml(text: str | bytes, folder: Path | None = None) -> Any:
    """Strings that are later used as paths count from `folder`."""
    try:
        loader = _Loader(text)
        loader.folder = folder
        value = loader.get_single_data()
        _refuse_endless_aliases(value)
        return value
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        content = text if isinstance(text, str) else text.decode(errors="ignore")
        hint = "; replace its tabs and no-break spaces with spaces" if {"\t", "\xa0"} & set(content) else ""
        raise UserError(f"{line}not valid YAML: {error.problem}{hint}") from None
    except yaml.YAMLError as error:
        raise UserError(f"not UTF-8 or UTF-16 text ({str(error).splitlines()[0]}); save it as UTF-8") from None
    except RecursionError:
        raise UserError("the YAML is nested too deeply") from None


def _refuse_endless_aliases(value: Any) -> None:
    waiting = [value]
    for _ in range(_MOST_VALUES):
        if not waiting:
            return
        if isinstance(item := waiting.pop(), dict | list):
            waiting += item.values() if isinstance(item, dict) else item
    raise UserError(f"the YAML holds more than {_MOST_VALUES:,} values once its aliases are expanded")
