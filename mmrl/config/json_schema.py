"""The config's JSON Schema, for editors. It adds to pydantic's the short forms that validators accept."""

from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any

from pydantic import BaseModel, PydanticUserError

from mmrl.config.loading import recipe_settings
from mmrl.config.schema import STAGE_KEYS, Config
from mmrl.config.validation import SWITCH, ConfigSection
from mmrl.core.console import notice
from mmrl.core.registry import RECIPES, TASKS, Registry

Schema = dict[str, Any]
_NULL, _TEXT = {"type": "null"}, {"type": "string"}


def json_schema() -> Schema:
    schema = Config.model_json_schema()
    top, known = schema["properties"], schema["$defs"]
    for section in ConfigSection.__subclasses__():
        for key, field in section.model_fields.items():
            if SWITCH in field.metadata:
                known[section.__name__]["properties"][key]["anyOf"].append({"type": "boolean"})
    tasks = {name: _embedded(each, f"task-{name}", known) for name, each in _loadable(TASKS, attrgetter("Options"))}
    top["tasks"]["properties"] = {name: options | {"required": []} for name, options in tasks.items()}
    known["RecipeConfig"]["properties"]["name"]["examples"] = RECIPES.names()
    known["RecipeConfig"]["allOf"] = [_recipe(name, each, known) for name, each in _loadable(RECIPES, recipe_settings)]
    source = known["SourceConfig"]["properties"]
    source["recipe"]["anyOf"].append(_TEXT)
    source["task"]["examples"] = TASKS.names()
    one, data = {"anyOf": [{"$ref": "#/$defs/SourceConfig"}, _TEXT]}, known["DataConfig"]
    for key in "train", "eval":
        forms = [{"type": "array", "items": one}, *one["anyOf"], _NULL]
        data["properties"][key] = {"description": data["properties"][key]["description"], "anyOf": forms}
    data["required"], schema["required"] = [], ["model"]  # the stages may have the data
    stage = known["StageConfig"]["properties"]
    stage["tasks"], stage["algorithm"] = top["tasks"], top["algorithm"]
    for name, keys in STAGE_KEYS.items():
        whole = known[f"{name.title()}Config"]["properties"]
        stage[name] |= {"properties": {key: whole[key] for key in keys}, "additionalProperties": False}
    for key in top.keys() - {"model"}:
        top[key] = {"description": top[key].get("description", ""), "anyOf": [top[key], _NULL]}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema"} | schema


def _recipe(name: str, model: type[BaseModel], known: Schema) -> Schema:
    settings = _embedded(model, f"recipe-{name}", known)
    settings["properties"]["name"] = _TEXT
    return {"if": {"properties": {"name": {"const": name}}, "required": ["name"]}, "then": settings}


def _embedded(model: type[BaseModel], prefix: str, known: Schema) -> Schema:
    try:
        schema = model.model_json_schema(ref_template=f"#/$defs/{prefix}-{{model}}")
    except PydanticUserError:  # a plugin's own type, which has no JSON form
        return {"properties": {}}
    known |= {f"{prefix}-{name}": each for name, each in schema.pop("$defs", {}).items()}
    return schema


def _loadable(registry: Registry[Any], model_of: Callable[[Any], type[BaseModel]]) -> Iterator[tuple[str, Any]]:
    for name in registry.names():
        try:
            yield name, model_of(registry.get(name))
        except Exception as error:
            notice(f"Warning: the schema leaves out {name}, which cannot be loaded ({error}).")
