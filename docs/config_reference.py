"""Prints docs/config.md from the config's types: `make docs`."""

import json

from mmrl import Config

INTRODUCTION = """\
<!-- Made by `make docs` from the types in mmrl/config. -->
# Config reference

Only `model.name` and `data.train` are required. Paths in a file count from that file. Paths in overrides, dicts and
shipped configs count from the working directory. An optional part of `algorithm`, `logging.wandb` and `data.curriculum`
also take `true` or `false`. `mmrl init` and `mmrl schema` give a JSON Schema, with which an editor checks and completes
these keys, the tasks' options and the recipes' settings.
"""
SECTIONS = {
    "model": "See [Models](models.md).",
    "data": "See [Your data](data.md). `N` is a source's place in the list, from 0.",
    "rollout": "See [GPUs and clusters](gpus.md#vllm) for `vllm` and `server`.",
    "algorithm": "See [Algorithms](algorithms.md) for the presets and formulas.",
    "train": "",
    "stages": "See [Stages](algorithms.md#stages).",
    "distributed": "See [GPUs and clusters](gpus.md).",
    "logging": "See [Running](running.md#loggers).",
}
SCHEMA = Config.model_json_schema()
KINDS = {"boolean": "true or false", "string": "text", "array": "list", "object": "mapping"}
BOUNDS = {"minimum": "from", "exclusiveMinimum": "above", "maximum": "up to", "exclusiveMaximum": "below"}


def forms(field):
    return [each for each in field.get("anyOf", [field]) if each.get("type") != "null"]


def section_in(field):
    form = forms(field)[0]
    reference = form.get("items", form).get("$ref")
    return reference and SCHEMA["$defs"][reference.rpartition("/")[2]]


def literal(value):
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


def takes(form):
    if choices := form.get("enum") or ("const" in form and [form["const"]]):
        return ", ".join(map(literal, choices))
    kind = form.get("type", "object")
    bounds = (f"{word} {form[key]:g}" for key, word in BOUNDS.items() if abs(form.get(key, 1e18)) < 1e18)
    return f"{'path' if form.get('format') == 'path' else KINDS.get(kind, kind)} {' and '.join(bounds)}".strip()


def rows(key, field, is_required):
    default = "required" if is_required else "" if field.get("default") in (None, "") else literal(field["default"])
    yield f"| `{key}` | {' or '.join(map(takes, forms(field)))} | {default} | {field.get('description', '')} |"
    if key not in ("data.eval", "data.train.N.recipe"):  # the one repeats data.train, and the other is open
        yield from inner_rows(key, field)


def inner_rows(key, field):
    if section := section_in(field):
        prefix = key + ".N" * (field.get("type") == "array")
        for name, inner in section["properties"].items():
            yield from rows(f"{prefix}.{name}", inner, name in section.get("required", []))


def table(title, remark, lines):
    heading = [f"## {title}", "", *[remark, ""] * bool(remark)]
    return "\n".join([*heading, "| Key | Takes | Default | Meaning |", "|---|---|---|---|", *lines, ""])


def page():
    fields = SCHEMA["properties"]
    others = (row for key, field in fields.items() if key not in SECTIONS for row in rows(key, field, False))
    tables = [table(f"`{key}`", remark, inner_rows(key, fields[key])) for key, remark in SECTIONS.items()]
    return "\n".join([INTRODUCTION, *tables, table("Other keys", "[Tasks](tasks.md) lists their options.", others)])


if __name__ == "__main__":
    print(page(), end="")
