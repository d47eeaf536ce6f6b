"""The configs for one GPU, from the command line, on shrunk models. PUBLISHED_MODELS and COCO name the real files."""

from pathlib import Path

import pytest
import torch

for needed in "transformers", "peft", "pydantic", "av", "cachetools", "num2words":
    pytest.importorskip(needed)

from coco_rows import detection_data
from helpers import read_jsonl, run_cli
from mmrl.run.checkpoints import Checkpoint
from mmrl_kernels.graphs import GraphRunner
from shrunk_models import published_folders, shrink

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.rehearsed,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]
SHORT = "train.prompts_per_step=1", "rollout.max_new_tokens=3", "train.learning_rate=1e-3", "output=run"


@pytest.mark.parametrize(
    ("config", "published", "tiny"),
    [
        ("qwen-3b-lora", "Qwen2.5-VL-3B-Instruct", "qwen2.5-vl"),
        ("qwen-7b-qlora", "Qwen2.5-VL-3B-Instruct", "qwen2.5-vl"),
        ("qwen3.5-4b-lora", "Qwen3.5-0.8B", "qwen3.5"),
    ],
)
def test_it_trains_evaluates_saves_and_resumes_on_the_fast_kernels(config, published, tiny, monkeypatch):
    if "qlora" in config:
        pytest.importorskip("bitsandbytes")
    source = published_folders().get(published)
    model = shrink(source, Path("model")) if source else f"tiny:{tiny}"
    settings = f"model.name={model}", *detection_data(count=2), *SHORT
    was_replayed = []
    run = GraphRunner.run

    def watched(self, key, step):
        was_replayed.append(key in self._replays)
        return run(self, key, step)

    monkeypatch.setattr(GraphRunner, "run", watched)
    first = run_cli("train", config, *settings, "train.steps=1")
    assert first.code == 0, first.err
    before = {name: weight.clone() for name, weight in Checkpoint.latest(Path("run")).tensors("weights").items()}
    resumed = run_cli("train", config, *settings, "train.steps=2")
    assert resumed.code == 0 and "Resuming after step 1" in resumed.err, resumed.err

    for result in first, resumed:
        assert "bfloat16" in result.err and "Triton layers, Triton loss" in result.err and "built-in" in result.err
        assert "is not used" not in result.err and "are not used" not in result.err, result.err
    assert was_replayed and all(was_replayed)
    metrics = read_jsonl("run/metrics.jsonl")
    assert sorted({step["step"] for step in metrics if "eval/accuracy" in step}) == [0, 1, 2]
    steps = [step for step in metrics if "grad_norm" in step]
    assert len(steps) == 2 and all(step["grad_norm"] > 0 and step["logprob_gap"] < 0.03 for step in steps)
    after = Checkpoint.latest(Path("run")).tensors("weights")
    assert all(not torch.equal(after[name], weight) for name, weight in before.items() if "lora_B" in name)
