"""`mmrl init` copies a shipped config for the user to edit."""

import json
from pathlib import Path

from mmrl.config.json_schema import json_schema
from mmrl.config.loading import shipped_configs
from mmrl.core.errors import UserError, suggestion

_SCHEMA_FILE = "mmrl.schema.json"


def copy_config(name: str, file: Path | None, force: bool) -> Path:
    """Writes the config, with the JSON Schema beside it, and returns the config's path."""
    shipped = shipped_configs()
    if name not in shipped:
        raise UserError(f"there is no shipped config {name!r}; {suggestion(name, shipped)}")
    file = file or Path(f"{name}.yaml")
    if file.exists() and not force:
        raise UserError(f"{file} already exists; name another file with -o, or replace it with --force")
    schema_comment = f"# yaml-language-server: $schema={_SCHEMA_FILE}\n"
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(schema_comment.encode() + shipped[name].read_bytes())
        file.with_name(_SCHEMA_FILE).write_text(json.dumps(json_schema(), indent=1))
    except OSError as error:
        raise UserError(f"cannot write {error.filename} ({error.strerror}); name another file with -o") from None
    return file
