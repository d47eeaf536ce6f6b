"""Everything that needs a CUDA device, on random weights. What cannot run is skipped, and listed by `-rs`."""

import importlib.metadata
import importlib.util
import math

import pytest
import torch

import mmrl
from head_cases import CASES, check_fused_logprobs, check_fused_loss
from helpers import FAMILIES, make_config
from mmrl.rollout.builtin import BuiltinRollout
from mmrl.training.gradient import accumulate_gradient
from mmrl_kernels.fused_head import fused_loss
from mmrl_kernels.selection import TOLERANCE, VARLEN, Kernels, attention_error, select_kernels
from mmrl_kernels.softmax import Tokens
from stock import (
    MEDIA,
    encode,
    gradients,
    make_policy,
    mixed_group,
    overall_error,
    sampling,
    stock_logprobs,
    stock_models,
    stock_step,
)

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]
CUDA = torch.device("cuda")


@pytest.fixture(autouse=True)
def without_tf32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def comparable_media(family):
    """Before 5.27, transformers places text after a Qwen video differently, so it is no yardstick there."""
    version = tuple(map(int, importlib.metadata.version("transformers").split(".")[:2]))
    return [kind for kind in MEDIA if "video" not in kind or version >= (5, 27) or not family.startswith("qwen2")]


def test_start_up_picks_the_fast_kernels():
    kernels = select_kernels(CUDA, torch.bfloat16, [64, 80, 128])
    assert (kernels.attention != "SDPA", kernels.loss, kernels.fallbacks) == (True, "Triton", ())


@pytest.mark.parametrize("name", VARLEN)
def test_attention_matches_float64(name):
    if name == "flash-attn" and not importlib.util.find_spec("flash_attn"):
        pytest.skip("flash-attn is not installed")
    assert attention_error(VARLEN[name], CUDA, torch.bfloat16, [32, 64, 72, 80, 128]) < TOLERANCE[torch.bfloat16]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.bfloat16, 1e-2)])
@pytest.mark.parametrize("case", [*CASES, (2500, 64, 151_936, None, 1, 0.8)], ids=str)
@pytest.mark.parametrize("kernel", ["Triton", "chunked torch"])
def test_the_fused_head_matches_float64(kernel, case, dtype, tolerance):
    check_fused_loss(Kernels(loss=kernel).softmax, case, CUDA, dtype, tolerance)
    check_fused_logprobs(Kernels(loss=kernel).softmax, case, CUDA, dtype, tolerance)


def test_whole_logits_are_never_held():
    rows, vocabulary = 8 * 2048, 151_936
    hidden, weight = (torch.randn(n, 256, device=CUDA).bfloat16().requires_grad_() for n in (rows, vocabulary))
    ids, bans = torch.zeros(rows, dtype=torch.long, device=CUDA), torch.zeros(vocabulary, dtype=torch.int8, device=CUDA)
    torch.cuda.reset_peak_memory_stats()
    before, tokens = torch.cuda.memory_allocated(), Tokens(ids, ids.to(torch.int8), bans, 1.0)
    fused_loss(hidden, weight, tokens, lambda logprobs, *_: -logprobs, Kernels(loss="Triton").softmax).loss.backward()
    assert torch.cuda.max_memory_allocated() - before < rows * vocabulary * 4 / 4


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 5e-2)])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_group_pass_and_the_sampler_equal_the_stock_model(family, dtype, tolerance):
    overrides = f"model.dtype={dtype}", "model.train_vision=true", "train.gradient_checkpointing=true"
    config = make_config(*overrides, "train.micro_batch_tokens=300", family=family)
    policy = make_policy(config)
    prompts = [encode(policy.family, kind) for kind in comparable_media(family)]
    rollouts, _, expected = stock_step(policy, config, prompts, [mixed_group(policy)] * len(prompts))
    assert accumulate_gradient(policy, rollouts, config).metrics["logprob_gap"] < tolerance
    assert overall_error(gradients(policy.model), expected) < tolerance
    _, stock = stock_models(policy, config)
    groups = BuiltinRollout(policy, 64, 300).generate(prompts, sampling(policy, longest=20))
    for prompt, (sampled, *_) in zip(prompts, groups, strict=True):
        gap = torch.tensor(sampled.logprobs) - stock_logprobs(stock, policy, prompt, sampled.ids).cpu()
        assert gap.abs().mean() < tolerance


@pytest.mark.parametrize("lora", ["null", "{rank: 8}"])
def test_the_toy_task_is_learned_in_bfloat16_and_resumed(lora):
    run = "train={steps: 80, prompts_per_step: 8, learning_rate: 2e-3}", "rollout={group_size: 16, max_new_tokens: 1}"
    overrides = *run, f"model.lora={lora}", "algorithm.kl_coef=0.001"
    assert mmrl.train(make_config(*overrides)).metrics[-1]["reward"] > 0.9
    resumed = mmrl.train(make_config(*overrides, "train.steps=81")).metrics[-1]
    assert resumed["reward"] > 0.9 and math.isfinite(resumed["grad_norm"])
