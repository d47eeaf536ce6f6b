"""Plants each fault that the simulation is meant to catch, in mmrl's own sampler and training pass."""

import pytest
import torch

from helpers import make_config
from mmrl.inference.native import model as decode_models
from mmrl.inference.native.sampler import NativeSampler
from mmrl.models.loading import load_family, load_weights
from mmrl_kernels.selection import Kernels
from other_models import saved_tiny
from simulated_cuda.state import CPU, card
from stock import accumulate_gradient, encode, make_group, make_policy, sampling

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.rehearsed,
    pytest.mark.skipif(not card.is_installed, reason="on a real GPU, these faults would spoil the process"),
]
FAST = Kernels("torch varlen", *["Triton"] * 4)


def policy_without_start_up_checks(monkeypatch, *overrides, family="qwen2.5-vl"):
    monkeypatch.setattr("mmrl.models.policy.select_kernels", lambda *_: FAST)
    return make_policy(make_config(*overrides, family=family))


@pytest.fixture
def policy(monkeypatch):
    return policy_without_start_up_checks(monkeypatch)


def decode(sampler, policy):
    prompt = encode(policy.family, "text")
    (turns,) = sampler.generate([prompt], sampling(policy, size=2, longest=2, shortest=2))
    return make_group(prompt, turns, [1.0, -1.0])


def test_without_a_fault_a_graph_is_recorded_and_replayed(policy, capsys):
    sampler = NativeSampler(policy, 8, 300)
    group = decode(sampler, policy)
    assert sampler.graphs.recordings == card.launches["graph"] == 1 and not capsys.readouterr().err
    assert accumulate_gradient(policy, [group], make_config()).metrics["logprob_gap"] < 0.05


def test_a_checkpoint_is_loaded_with_its_buffers():
    """transformers makes them again after loading, with factories that the simulation patches."""
    configs = make_config(), make_config(saved_tiny("qwen2.5-vl"))
    built, loaded = (load_weights(load_family(config.model), CPU, torch.float32) for config in configs)
    torch.testing.assert_close(dict(loaded.named_buffers()), dict(built.named_buffers()))


def test_an_index_that_was_not_uploaded(policy, monkeypatch):
    group = decode(NativeSampler(policy, 8, 300), policy)
    monkeypatch.setattr("mmrl_kernels.shared_prompt.upload", lambda tensor, _: tensor)
    with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
        accumulate_gradient(policy, [group], make_config())


def test_a_host_tensor_given_to_triton(policy):
    policy.bans = policy.bans.cpu()
    with pytest.raises(ValueError, match="cannot be accessed from Triton"):
        decode(NativeSampler(policy, 8, 300), policy)


def test_a_wait_inside_a_capture(policy, monkeypatch, capsys):
    rotary_embedding = decode_models.rotary_embedding

    def looking_at_the_positions(decoder, hidden, positions):
        assert positions.max().item() >= 0
        return rotary_embedding(decoder, hidden, positions)

    monkeypatch.setattr(decode_models, "rotary_embedding", looking_at_the_positions)
    sampler = NativeSampler(policy, 8, 300)
    decode(sampler, policy)
    assert "operation not permitted when stream is capturing" in capsys.readouterr().err
    assert sampler.graphs.recordings == 0


def test_a_stale_address(policy, monkeypatch):
    sampler = NativeSampler(policy, 8, 300)
    decode(sampler, policy)
    monkeypatch.setattr(sampler.graphs, "forget", lambda: None)
    norm = policy.family.language_model(policy.model).norm
    norm.weight.data = norm.weight.data.clone()
    with pytest.raises(MemoryError, match="uses memory that has been freed"):
        decode(sampler, policy)


def test_a_replay_keeps_the_python_values_of_its_capture():
    values = torch.ones(2, device="cuda")
    factor = 2
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    product = values * factor
    values.add_(1)
    graph.capture_end()
    assert values.tolist() == [1, 1]
    factor = 3
    graph.replay()
    graph.replay()
    assert product.tolist() == [4, 4] and values.tolist() == [3, 3]


@pytest.mark.parametrize("family", ["qwen3-vl-moe", "qwen3.5-moe"])
@pytest.mark.parametrize(("capability", "is_recorded"), [((9, 0), True), ((8, 0), False)])
def test_no_graph_copies_the_experts_matrices(family, capability, is_recorded, monkeypatch, capsys):
    monkeypatch.setattr(card, "capability", capability)
    policy = policy_without_start_up_checks(monkeypatch, family=family)
    sampler = NativeSampler(policy, 8, 300)
    decode(sampler, policy)
    assert sampler.graphs.recordings == is_recorded
    assert ("experts can be recorded only" in capsys.readouterr().err) != is_recorded
    for graph in sampler.graphs._graphs:
        assert graph.launches["_grouped_mm"] == 2 * len(policy.family.language_model(policy.model).layers)


def test_the_cache_takes_only_what_the_card_has_free(policy, monkeypatch):
    prompts = [encode(policy.family, "text")] * 3
    roomy = NativeSampler(policy, 8, 300)
    roomy.generate(prompts, sampling(policy, size=2, longest=2, shortest=2))
    monkeypatch.setattr(card, "free_bytes", 4 * roomy.cache.nbytes)
    tight = NativeSampler(policy, 8, 300)
    groups = tight.generate(prompts, sampling(policy, size=2, longest=2, shortest=2))
    assert tight.cache.nbytes < 0.7 * roomy.cache.nbytes and all(len(turn) == 2 for group in groups for turn in group)
