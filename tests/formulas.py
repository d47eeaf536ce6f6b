"""Each preset's advantage and loss, written plainly from its paper. Tensors are one completion's tokens."""

import math

import torch

PRESETS = ["grpo", "explore", "dapo", "dr_grpo", "gspo", "cispo", "sapo", "cpgd", "rloo", "reinforce_pp", "bnpo"]


def advantages(name, rewards):
    """`rewards` is `[groups, completions]`."""
    centred = rewards - rewards.mean(1, keepdim=True)
    if name == "dr_grpo":
        return centred
    if name == "explore":
        return centred / (rewards.mean(1, keepdim=True) - rewards.amin(1, keepdim=True) + 1e-6)
    if name == "rloo":
        return rewards - (rewards.sum(1, keepdim=True) - rewards) / (rewards.shape[1] - 1)
    if name == "reinforce_pp":
        return (rewards - rewards.mean()) / (rewards.std() + 1e-6)
    if name == "bnpo":
        p = rewards.mean(1, keepdim=True)
        k = p.mean() * (1 - p.mean()) / p.var() - 1
        alpha, beta = (max(1.0, float(1 + k * share / 3)) for share in (p.mean(), 1 - p.mean()))
        density = (
            p ** (alpha - 1) * (1 - p) ** (beta - 1) * math.gamma(alpha + beta) / math.gamma(alpha) / math.gamma(beta)
        )
        return centred * (1 / density).clamp(max=1e6)
    return centred / (rewards.std(1, keepdim=True) + 1e-6)


def _clipped(ratio, advantage, low=0.2, high=0.2):
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - low, 1 + high) * advantage)


def surrogate(name, new, old, advantage):
    """For each token, or one value for the whole completion."""
    ratio = (new - old).exp()
    if name == "gspo":
        return _clipped(ratio.prod() ** (1 / len(new)), advantage, 3e-4, 4e-4)
    if name == "rloo":
        return _clipped(ratio.prod(), advantage)
    if name == "cispo":
        return -ratio.detach().clamp(max=5) * advantage * new
    if name == "sapo":
        temperature = 1.0 if advantage > 0 else 1.05
        return -advantage * 4 / temperature * torch.sigmoid(temperature * (ratio - 1))
    if name == "cpgd":
        bounded = torch.minimum(new, old + math.log(1.2)) if advantage > 0 else torch.maximum(new, old + math.log(0.8))
        return -advantage * bounded + 0.001 * (ratio.detach() - 1).clamp(max=2) * new
    if name == "sft":
        return -advantage * new
    return _clipped(ratio, advantage, high=0.28 if name == "dapo" else 0.2)


def aggregated(name, losses, max_new_tokens):
    if name in ("gspo", "sapo", "rloo"):
        return sum(each.mean() for each in losses) / len(losses)
    if name == "dr_grpo":
        return sum(each.sum() for each in losses) / (len(losses) * max_new_tokens)
    return torch.cat(losses).mean()


def shift(number, length):
    """Old minus new log-probs. In turn, sequences' ratios are inside every clip and some beyond each side."""
    wave = torch.sin(1.7 * torch.arange(length, dtype=torch.float64) + number)
    return 2 * (wave - wave.mean()) + [1e-4, 0.5, -0.5, -1e-4, -1.9, 0.9, -0.4][number % 7]
