"""The docs' examples work, and the docs name what exists."""

import inspect
import re
from pathlib import Path

import pytest
from pydantic import BaseModel

from mmrl import Config
from mmrl.config import algorithm
from mmrl.config.data import CurriculumConfig
from mmrl.config.loading import load_config
from mmrl.registry import RECIPES, TASKS

ROOT = Path(__file__).parent.parent
PAGES = {path.stem: path.read_text() for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def is_section(value):
    return isinstance(value, type) and issubclass(value, BaseModel)


def blocks(language):
    return [block for page in PAGES.values() for block in re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL)]


@pytest.mark.parametrize("block", blocks("yaml"), ids=lambda block: block[:20])
def test_configs_load(block):
    Path("c.yaml").write_text(block)
    assert load_config("c.yaml").data.train


@pytest.mark.parametrize("block", blocks("python"), ids=lambda block: block[:20])
def test_examples_run(block, monkeypatch):
    for registry in TASKS, RECIPES:
        monkeypatch.setattr(registry, "loaded", {})
    names = {"__name__": "example"}
    exec(block, names)
    if "captions" in names:
        Path("a.csv").write_text("file,text\na.png,hello\nb.png,hi\nc.png")
        assert [type(each).__name__ for each in names["captions"](Path("a.csv"))] == ["Sample", "LeftOut", "UserError"]


def test_every_key_option_and_setting_is_named():
    def built_in(registry):
        return {
            name: registry.get(name) for name in registry.names() if registry.get(name).__module__.startswith("mmrl_")
        }

    expected = {"config": set(), "tasks": set(), "data": set(), "algorithms": set()}
    sections = [CurriculumConfig, *(each for each in vars(algorithm).values() if is_section(each))]
    expected["algorithms"] = {key for each in sections for key in each.model_fields} - {"name"} | set(algorithm.PRESETS)
    for name, field in Config.model_fields.items():
        has_keys = is_section(field.annotation) and name != "algorithm"
        expected["config"] |= {f"{name}.{key}" for key in field.annotation.model_fields} if has_keys else {name}
    for name, task in built_in(TASKS).items():
        expected["tasks"] |= {name, *task.Options.model_fields}
    for name, recipe in built_in(RECIPES).items():
        expected["data"] |= {name, *inspect.signature(recipe).parameters}
    assert [
        name for page, names in expected.items() for name in names if not re.search(f"`{name}[`:]", PAGES[page])
    ] == []
