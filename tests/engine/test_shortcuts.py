"""The quicker paths give the plain ones' results, and do less."""

import gzip
import json
from pathlib import Path

import pytest
import torch

import mmrl
from helpers import FAMILIES, make_config
from mmrl.models.loading import load_family, load_weights
from mmrl.models.shortcuts import speed_up_layers
from mmrl.rollout.builtin import BuiltinRollout
from stock import (
    MEDIA,
    accumulate_gradient,
    encode,
    gradients,
    make_policy,
    mixed_group,
    nudge,
    sampling,
    stock_logprobs,
    stock_step,
    worst_error,
)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_gradient_is_exact_with_every_layer_on_onednn(family, monkeypatch):
    monkeypatch.setattr("mmrl_kernels.linear._SMALLEST_WEIGHT", 0)
    config = make_config("model.train_vision=true", "train.gradient_checkpointing=true", family=family)
    policy = make_policy(config)
    prompts = [encode(policy.family, kind) for kind in ("text", "unequal images")]
    rollouts, _, expected = stock_step(policy, config, prompts, [mixed_group(policy)] * 2)
    assert accumulate_gradient(policy, rollouts, config).metrics["logprob_gap"] < 2e-5
    assert worst_error(gradients(policy.model), expected) < 1e-4


@pytest.mark.parametrize("family", FAMILIES)
def test_the_gpus_fused_norm_gives_the_stock_gradient(family):
    config = make_config("model.train_vision=true", family=family)
    policy, found = make_policy(config), []
    for fused in False, True:
        model = load_weights(load_family(config.model), policy.device, policy.dtype)
        if fused:
            speed_up_layers(model, torch.device("cuda"))
            assert "forward" in vars(policy.family.language_model(model).norm)
        stock_logprobs(model, policy, encode(policy.family, "image"), [5, 6, 7]).sum().backward()
        found.append(gradients(model))
    assert worst_error(*found) < 1e-4


def test_the_last_mlp_sees_only_the_rows_that_predict_a_token():
    config, seen = make_config(), []
    policy = make_policy(config)
    rollouts, *_ = stock_step(policy, config, [encode(policy.family, "image")], [[([5, 6, 7], 1.0), ([8, 9], -1.0)]])
    for layer in policy.model.model.language_model.layers:
        layer.mlp.up_proj.register_forward_hook(lambda _, __, output: seen.append(output.shape[1]))
    metrics, prompt = accumulate_gradient(policy, rollouts, config).metrics, len(rollouts[0].prompt)
    assert seen == [prompt + 3, 1 + 3]
    assert (metrics["tokens/computed"], metrics["tokens/saved"]) == (prompt + 3, prompt)


@pytest.mark.parametrize("temperature", [0.0, 1.0])
@pytest.mark.parametrize("family", ["qwen3-vl", "smolvlm"])
def test_decoding_with_fixed_shapes_draws_the_same_tokens(family, temperature, monkeypatch):
    monkeypatch.setattr("mmrl.rollout.decoding._LEAST_ROOM", 4)
    policy = make_policy(make_config("model.lora.rank=4", family=family))
    nudge(policy)
    policy.end_ids = list(range(0, 500, 25))  # so that rows leave at many lengths
    prompts, settings = [encode(policy.family, kind) for kind in MEDIA], sampling(policy, 4, 40, 0, temperature)
    fixed, plain = (BuiltinRollout(policy, 12, 300, replay).generate(prompts, settings) for replay in (True, False))
    assert len({len(each.ids) for group in plain for each in group}) > 8 * temperature
    for ours, theirs in (pair for groups in zip(fixed, plain, strict=True) for pair in zip(*groups, strict=True)):
        assert (ours.ids, ours.truncated) == (theirs.ids, theirs.truncated)
        assert ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-4)


@pytest.mark.parametrize("replay", [True, False])
def test_logits_that_are_not_finite_are_reported(replay):
    policy = make_policy(make_config())
    nudge(policy, torch.nan)
    with pytest.raises(FloatingPointError, match="logits are not finite"):
        BuiltinRollout(policy, 8, 300, replay).generate([encode(policy.family, "text")], sampling(policy))


def test_one_step_can_be_profiled_and_every_phase_is_timed():
    metrics = mmrl.train(make_config("train.profile_step=2")).metrics[-1]
    phases = [metrics[f"time/{phase}"] for phase in ("data", "rollout", "reward", "train", "update")]
    assert min(phases) > 0 and sum(phases) == pytest.approx(metrics["time/step"])
    (trace,) = Path("run").glob("profile-step-2-*")
    assert "aten::mm" in {event.get("name") for event in json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]}
