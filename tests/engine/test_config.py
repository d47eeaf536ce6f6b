from pathlib import Path

import pytest
import yaml

from helpers import make_config, settings
from mmrl import UserError, register_recipe
from mmrl.config.loading import load_config, shipped_configs


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.lerning_rate=1", "train.lerning_rate: unknown key; did you mean 'learning_rate'?"),
        ("trian.steps=1", "did you mean 'train'?"),
        ("train.group_size=4", "did you mean 'rollout.group_size'?"),
        ("tasks.counting.thinkng=true", "tasks.counting.thinkng: unknown key; did you mean 'thinking'?"),
        ("tasks.countng.thinking=true", "did you mean 'counting'?"),
        ("data.train.0.task=groundng", "data.train.0.task: unknown task 'groundng'; did you mean 'grounding'?"),
        ("data.train.0.recipe.cuont=1", "data.train.0.recipe.cuont: unknown key; did you mean 'count'?"),
        ("data.train.0.path=rows.jsonl", "either `path` or `recipe`"),
        ("data.train.3.weight=2", "list of 1"),
        ("data.train=[]", "data.train"),
        ("rollout.group_size=1", "rollout.group_size: must be at least 2"),
        ("rollout.temperature=0", "rollout.temperature: must be at least"),
        ("rollout.top_p=0.8", "uncut"),
        ("rollout.min_new_tokens=9", "above max_new_tokens"),
        ("train.learning_rate=nan", "finite"),
        ("train.steps=many", "train.steps: should be a valid integer"),
        ("model=qwen", "model: should be a mapping"),
        ("train.steps", "write key=value"),
        ("tasks.counting={accuracy_weight: 0, format_weight: 0}", "cannot both be 0"),
        ("tasks.counting.prompts=[Count]", "must contain {question}"),
        ("plugins=[absent.py]", "there is no file"),
    ],
)
def test_mistakes_name_the_key_and_the_mend(override, message):
    with pytest.raises(UserError) as caught:
        make_config(override)
    assert message in str(caught.value)


def test_defaults():
    Path("mine.yaml").write_text("model: {name: a/b}\ndata: {train: [{path: x/rows.jsonl}]}\ntrain:\n")
    config, lora = load_config("mine.yaml"), load_config("mine.yaml", ["model.lora.rank=8"])
    assert (config.train.learning_rate, lora.train.learning_rate, lora.model.lora.alpha) == (1e-6, 2e-5, 16)
    assert (config.rollout.group_size, config.rollout.temperature, config.algorithm.kl_coef) == (8, 1, 0)
    assert (config.data.train[0].name, config.output) == ("rows", Path.cwd() / "runs/mine")


def test_paths_count_from_the_file_and_overrides_from_the_working_directory():
    @register_recipe("located")
    def located(folder: Path, rate: object = None):
        return []

    Path("project/model").mkdir(parents=True)
    Path("project/plugin.py").touch()
    sources = "[{path: a.jsonl}, {recipe: {name: located, folder: images, rate: 1e-6}}, {path: b.jsonl}]"
    Path("project/c.yaml").write_text(
        f"model: {{name: model}}\ndata: {{train: {sources}}}\nplugins: [plugin.py]\noutput: o"
    )
    config, project = load_config("project/c.yaml", ["data.train.2.path=b.jsonl"]), Path.cwd() / "project"
    first, second, third = config.data.train
    assert (first.path, second.recipe.folder, third.path) == (
        project / "a.jsonl",
        project / "images",
        Path.cwd() / "b.jsonl",
    )
    assert (config.model.name, config.output) == (str(project / "model"), project / "o")
    assert second.recipe.rate == 1e-6


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_yaml_as_windows_saves_it(encoding):
    Path("c.yaml").write_text(yaml.safe_dump(settings()), encoding=encoding, newline="\r\n")
    assert load_config("c.yaml") == make_config()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train: {steps: 1}\ntrain: {seed: 1}", "line 2: not valid YAML: 'train' is set twice"),
        ("model: [", "not valid YAML"),
        ("model: !!python/object/apply:os.mkdir [made]", "not valid YAML"),
        ("model:\n\tname: x", "replace its tabs"),
        ("", "a YAML mapping"),
        ("[" * 5000, "nested too deeply"),
    ],
    ids=range(6),
)
def test_broken_yaml(text, message):
    Path("c.yaml").write_text(text)
    with pytest.raises(UserError, match=f"c.yaml: .*{message}"):
        load_config("c.yaml")
    assert not Path("made").exists()


@pytest.mark.parametrize("name", shipped_configs())
def test_shipped_configs_load_by_name(name):
    assert load_config(name).output == Path.cwd() / "runs" / name
