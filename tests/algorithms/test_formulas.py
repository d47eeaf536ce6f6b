"""Advantages and losses against their formulas: alone in float64, and through the engine against the stock model."""

import math
from dataclasses import replace

import pytest
import torch

import formulas
from formulas import PRESETS
from helpers import make_config
from mmrl.algorithms.advantages import advantages
from mmrl.algorithms.losses import PolicyLoss, token_weights
from mmrl.config.algorithm import AlgorithmConfig
from mmrl.core.segment import Segment
from mmrl.distributed.cluster import Cluster
from mmrl.learner import gradient, passes
from stock import (
    FLAT_GROUP,
    accumulate_gradient,
    encode,
    gradients,
    make_group,
    make_policy,
    mixed_group,
    nudge,
    stock_logprobs,
    stock_models,
    turns_of,
    worst_error,
)


def preset_advantages(name, rewards):
    settings = AlgorithmConfig(name=name)
    return advantages(rewards, settings.baseline, settings.scale)


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("name", PRESETS)
def test_advantages(name, binary):
    rewards = torch.rand(9, 6, generator=torch.Generator().manual_seed(0), dtype=torch.float64) ** 2
    rewards = (rewards > 0.4).double() if binary else rewards
    rewards[0] = 0.0
    found = torch.tensor(preset_advantages(name, rewards.tolist()), dtype=torch.float64)
    torch.testing.assert_close(found, formulas.advantages(name, rewards), rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("name", PRESETS)
def test_equal_rewards_give_exactly_no_advantage_and_odd_ones_a_bounded_one(name):
    assert preset_advantages(name, [[0.35] * 7] * 3) == [[0.0] * 7] * 3
    for rewards in [[0.0, 1.0]], [[0.0, 1.0], [1.0, 0.0]], [[-1.0, 0.2], [1.2, 1.2]], [[0.1, 0.2], [0.3, 0.0]]:
        first, *_ = preset_advantages(name, rewards)
        assert 0 < abs(first[0]) < 5 and first[0] != first[1]


@pytest.mark.parametrize("right", [1, 3, 9])
def test_scaling_by_the_mean_gives_the_gradient_of_the_log_of_the_chance_of_success(right):
    logits = torch.tensor([right, 10 - right], dtype=torch.float64).log().requires_grad_()
    logprobs, drawn = logits.log_softmax(0), [0] * right + [1] * (10 - right)
    (found,) = advantages([[0.1 if wrong else 1.0 for wrong in drawn]], scale="mean")
    estimate = (torch.tensor(found) * logprobs[drawn]).mean()
    one, other = (torch.autograd.grad(each, logits, retain_graph=True) for each in (estimate, logprobs[0]))
    torch.testing.assert_close(one, other, rtol=1e-4, atol=0)


@pytest.mark.parametrize("extras", [{}, {"kl_coef": 0.3, "entropy_coef": 0.2}], ids=["alone", "KL and entropy"])
@pytest.mark.parametrize("name", [*PRESETS, "sft"])
def test_losses_off_policy_in_float64(name, extras):
    sizes = [5, 1, 9, 4, 7, 3, 6] * 2
    signs = [0.7] * 7 + [-1.3] * 7
    new, entropy, reference = -torch.rand(3, sum(sizes), generator=torch.Generator().manual_seed(0)).double()
    old = new + torch.cat([formulas.shift(number, size) for number, size in enumerate(sizes)])
    inputs = new.requires_grad_(), entropy.requires_grad_()

    gap = reference - new
    others = extras.get("kl_coef", 0) * (gap.exp() - gap - 1) - extras.get("entropy_coef", 0) * entropy
    each = zip(new.split(sizes), old.split(sizes), signs, others.split(sizes), strict=True)
    expected = formulas.aggregated(name, [formulas.surrogate(name, *own) + more for *own, more in each], 10)

    settings, sequences = AlgorithmConfig(name=name, **extras), torch.repeat_interleave(torch.tensor(sizes))
    lengths, values = (torch.tensor(each, dtype=torch.float64)[sequences] for each in (sizes, signs))
    weights = token_weights(settings.aggregation, lengths, sum(sizes), len(sizes), 10)
    loss = PolicyLoss(settings, values, weights, sequences, lengths, old, reference if extras else None)
    found = loss(*inputs, slice(None)).sum()
    assert 0 < loss.beyond_the_clip(new.detach()).double().mean() < 1
    for one, other in zip(
        *([each, *torch.autograd.grad(each, inputs, materialize_grads=True)] for each in (found, expected)), strict=True
    ):
        torch.testing.assert_close(one, other, rtol=1e-10, atol=1e-13)


def stock_update(name, policy, config, prompts, groups, olds):
    """Gives rollouts that carry the old log-probs, the loss and the gradients."""
    _, model = stock_models(policy, config)
    losses, rollouts = [], []
    for prompt, group in zip(prompts, groups, strict=True):
        completions = []
        for ids, advantage in group:
            new = stock_logprobs(model, policy, prompt, ids).double()
            old = olds(prompt, ids, new.detach())
            losses.append(formulas.surrogate(name, new, old, advantage) + 0 * new)
            completions.append(Segment.of_turn(ids, old.tolist()))
        rollouts.append(make_group(prompt, completions, [advantage for _, advantage in group], "replayed"))
    (loss := formulas.aggregated(name, losses, config.rollout.max_new_tokens)).backward()
    return rollouts, loss.item(), gradients(model)


def setup(name, *overrides):
    config = make_config(f"algorithm.name={name}", *overrides)
    nudge(policy := make_policy(config), 0.005)
    prompts = [encode(policy.family, kind) for kind in ("image", "video", "text")]
    opposite = [(ids, -advantage) for ids, advantage in mixed_group(policy)]
    return config, policy, prompts, [mixed_group(policy), opposite, FLAT_GROUP]


def as_fresh(rollouts):
    return [
        replace(each, trajectories=[replace(one, origin="fresh") for one in each.trajectories]) for each in rollouts
    ]


@pytest.mark.parametrize("replayed", [False, True], ids=["on-policy", "replayed"])
@pytest.mark.parametrize("name", PRESETS)
def test_the_engine_under_any_split(name, replayed, monkeypatch):
    config, policy, *work = setup(name, "algorithm.replay=true")
    olds = lambda _, ids, new: new + replayed * formulas.shift(len(ids) + 2, len(ids))  # noqa: E731
    rollouts, loss, expected = stock_update(name, policy, config, *work, olds)
    if not (replayed and name in ("gspo", "rloo")):
        monkeypatch.setattr(passes, "fused_logprobs", None)  # the one-pass kernel must do
    for config.train.micro_batch_tokens in 100_000, 1:
        found = accumulate_gradient(policy, rollouts if replayed else as_fresh(rollouts), config).metrics
        assert found["loss"] == pytest.approx(loss, rel=1e-4, abs=1e-6)
        assert worst_error(gradients(policy.model), expected) < 1e-4
        assert ("logprob_gap" in found) != replayed and (found.get("clipped", 0) > 0) == replayed


@pytest.mark.parametrize("name", ["dapo", "gspo", "cpgd"])
def test_a_second_update_is_against_the_first_pass_even_if_memory_then_runs_out(name, monkeypatch):
    config, policy, *work = setup(name)
    rollouts, *_ = stock_update(name, policy, config, *work, lambda _, __, new: new + 0.01)  # a sampler's rounding
    known = {
        (each.prompt.segment, one.ids): torch.tensor(one.logprobs) - 0.01 for each in rollouts for one in turns_of(each)
    }
    engine = gradient.GradientPass(policy, config, Cluster())
    train_batch = engine.pack(as_fresh(rollouts))
    engine.run(train_batch, policy.model.zero_grad)
    nudge(policy, 0.005)
    _, loss, expected = stock_update(name, policy, config, *work, lambda prompt, ids, _: known[prompt, tuple(ids)])

    def too_large(policy, batches, losses):
        if len(batches) < 4:
            raise torch.OutOfMemoryError
        return passes.run_micro_batches(policy, batches, losses)

    monkeypatch.setattr(gradient, "run_micro_batches", too_large)
    found = engine.run(train_batch, policy.model.zero_grad).metrics
    assert found["clipped"] > 0 and found["loss"] == pytest.approx(loss, rel=1e-4)
    assert worst_error(gradients(policy.model), expected) < 1e-4


def test_importance_weights_are_the_capped_ratio_and_carry_no_gradient():
    logprobs, ones = torch.full((4,), -1.0, requires_grad=True), torch.ones(4)
    sampler = torch.tensor([-1.0 + math.log(2), -1.0, -30.0, math.nan])
    loss = PolicyLoss(
        AlgorithmConfig(), ones, ones, torch.arange(4), ones, sampler_logprobs=sampler, importance_cap=3.0
    )
    loss(logprobs, logprobs, slice(None)).sum().backward()
    assert logprobs.grad.tolist() == pytest.approx([-0.5, -1, -3, -1])
