"""`mmrl new-task` writes a plugin, its test and a config, which work as written."""

import importlib.util
import keyword
import re
from pathlib import Path
from string import Template

from mmrl.core.errors import UserError
from mmrl.core.registry import TASKS


def write_task(name: str) -> list[Path]:
    """Writes the plugin, the test and the config in the working directory, and returns their paths in that order."""
    module = name.replace("-", "_")
    if not re.fullmatch(r"[a-z][a-z0-9_]*", module) or keyword.iskeyword(module):
        raise UserError(f"{name!r} cannot name a Python file; use lower-case letters, digits and _, as in colour_names")
    paths_by_template = {
        "task.py.template": Path(f"{module}.py"),
        "test.py.template": Path(f"test_{module}.py"),
        "config.yaml.template": Path(f"{module}.yaml"),
    }
    for path in paths_by_template.values():
        if path.exists():
            raise UserError(f"{path} already exists; move it, or choose another name")
    if name in TASKS.names() or importlib.util.find_spec(module):
        raise UserError(f"{name!r} is taken by a task or an installed module; choose another name")

    class_name = module.title().replace("_", "") + "Task"
    for template_name, path in paths_by_template.items():
        template = Template(Path(__file__).with_name(template_name).read_text(encoding="utf-8"))
        path.write_text(template.substitute(name=name, module=module, cls=class_name))
    return list(paths_by_template.values())
