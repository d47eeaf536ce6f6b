"""Checks of the fused head against float64, for the CPU and the GPU alike."""

import torch

from mmrl_kernels.fused_head import fused_logprobs, fused_loss
from mmrl_kernels.reference import logprobs_and_entropy, relative_error
from mmrl_kernels.softmax import BANNED, BANNED_EARLY, Tokens

# rows, hidden size, vocabulary, chunk, scale of the logits, temperature
CASES = [
    (1, 8, 7, None, 1, 1.0),
    (13, 17, 4097, 5, 1, 0.6),
    (9, 8, 12289, 4, 1, 1.7),  # its first block of 4,096 is wholly banned
    (11, 8, 4096, 11, 64, 1.0),
    (7, 8, 301, 3, 8192, 0.7),  # logits of 10,000 and more
]


def make_case(case, device, dtype):
    rows, size, vocabulary, _, scale, temperature = case
    generator = torch.Generator().manual_seed(rows)
    # Multiples of 1/8 give exact products, so that even huge logits are the same numbers in float64.
    hidden = (torch.randn(rows, size, generator=generator) * 8).round() / 8 * scale
    weight = (torch.randn(vocabulary, size, generator=generator) * 4).round() / 8
    bans = torch.zeros(vocabulary, dtype=torch.int8)
    bans[: vocabulary // 3], bans[-1], bans[-3] = BANNED, BANNED, BANNED_EARLY
    ids = torch.randint(vocabulary // 3, vocabulary - 3, (rows,), generator=generator)
    early = (torch.arange(rows) % 2).to(torch.int8)
    ids[0] = vocabulary - 3
    tokens = Tokens(ids.to(device), early.to(device), bans.to(device), temperature)
    return hidden.to(device, dtype).requires_grad_(), weight.to(device, dtype).requires_grad_(), tokens


def exact(hidden, weight, tokens):
    inputs = [each.detach().double().requires_grad_() for each in (hidden, weight)]
    return inputs, *logprobs_and_entropy(inputs[0] @ inputs[1].T, tokens)


def assert_close(found, expected, tolerance):
    for one, other in zip(found, expected, strict=True):
        assert relative_error(one, other) < tolerance or (one - other).abs().max() < 1e-7


def grpo_formula(advantages, weights, old, reference, kl_coef):
    def loss(logprobs, entropy, rows):
        ratio, gap = (logprobs - old[rows]).exp(), reference[rows] - logprobs
        surrogate = torch.minimum(ratio * advantages[rows], ratio.clamp(0.8, 1.2) * advantages[rows])
        return weights[rows] * (kl_coef * (gap.exp() - gap - 1) - surrogate)

    return loss


def check_fused_loss(softmax, case, device, dtype, tolerance, make_loss=grpo_formula):
    """Off-policy, with clipping active, importance weights and KL."""
    hidden, weight, tokens = make_case(case, device, dtype)
    inputs, logprobs, entropy = exact(hidden, weight, tokens)
    steps = torch.arange(len(hidden), device=device)
    advantages, weights = (steps * 2.3 + 1).sin().double(), 0.5 + (steps % 3).double()
    old, reference = logprobs.detach() + 0.5 * (steps * 1.1).sin(), logprobs.detach() + (steps * 0.7).cos()
    expected = grpo_formula(advantages, weights, old, reference, 0.1)(logprobs, entropy, slice(None)).sum()

    output = fused_loss(hidden, weight, tokens, make_loss(advantages, weights, old, reference, 0.1), softmax, case[3])
    assert_close(output[1:], [logprobs, entropy], 2e-5)
    # A log-prob of -50,000 has an fp32 spacing of 0.004, which the ratio inherits.
    tolerance = max(tolerance, 2e-7 * logprobs.abs().max().item())
    assert_close([output.loss], [expected], tolerance)
    found = torch.autograd.grad(3 * output.loss, [hidden, weight])
    assert_close(found, torch.autograd.grad(3 * expected, inputs), tolerance)


def check_fused_logprobs(softmax, case, device, dtype, tolerance):
    def sequence_loss(logprobs, entropy):
        return logprobs.mean().square() + (entropy * torch.arange(1, len(entropy) + 1, device=device)).sum()

    hidden, weight, tokens = make_case(case, device, dtype)
    inputs, *expected = exact(hidden, weight, tokens)
    found = fused_logprobs(hidden, weight, tokens, softmax, case[3])
    assert_close(found, expected, 2e-5)
    gradients = torch.autograd.grad(sequence_loss(*found), [hidden, weight])
    assert_close(gradients, torch.autograd.grad(sequence_loss(*expected), inputs), tolerance)
