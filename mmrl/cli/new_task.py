"""`mmrl new-task`: a plugin, its test and a config, which work as written."""

import importlib.util
import keyword
import re
from pathlib import Path
from string import Template

from mmrl.core.errors import UserError
from mmrl.core.registry import TASKS


def write_task(name: str) -> list[Path]:
    module = name.replace("-", "_")
    if not re.fullmatch(r"[a-z][a-z0-9_]*", module) or keyword.iskeyword(module):
        raise UserError(f"{name!r} cannot name a Python file; use lower-case letters, digits and _, as in colour_names")
    files = {
        "task.py": Path(f"{module}.py"),
        "test.py": Path(f"test_{module}.py"),
        "config.yaml": Path(f"{module}.yaml"),
    }
    if existing := [path for path in files.values() if path.exists()]:
        raise UserError(f"{existing[0]} already exists; move it, or choose another name")
    if name in TASKS.names() or importlib.util.find_spec(module):
        raise UserError(f"{name!r} is taken by a task or an installed module; choose another name")
    for template, path in files.items():
        text = Template(Path(__file__).with_name(f"{template}.template").read_text(encoding="utf-8"))
        path.write_text(text.substitute(name=name, module=module, cls=module.title().replace("_", "") + "Task"))
    return list(files.values())
