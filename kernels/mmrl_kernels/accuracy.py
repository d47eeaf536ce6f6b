"""How far a kernel is from its fp64 reference, on a small case."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from mmrl_kernels import reference
from mmrl_kernels.decode import DecodeCache
from mmrl_kernels.fused_head import fused_loss
from mmrl_kernels.matmul import Matmul
from mmrl_kernels.shared_prompt import Layout, shared_prompt_attention
from mmrl_kernels.softmax import BANNED, BANNED_EARLY, Softmax, Tokens
from mmrl_kernels.varlen import Segments, Varlen


def attention_error(varlen: Varlen, device: torch.device, dtype: torch.dtype, head_sizes: Sequence[int]) -> float:
    """The worst relative error of outputs and gradients, over a packed row and a tower's windows."""
    groups, windows = [(137, [5, 1, 40]), (9, [3, 17])], [64, 12, 136]
    layout, segments = Layout.of(groups, device), Segments.of(windows, windows, causal=False, device=device)
    window_mask = torch.block_diag(*(torch.ones(length, length) for length in windows)).bool()
    errors = []
    for size in head_sizes:
        scale = size**-0.5
        packed = partial(shared_prompt_attention, layout=layout, scale=scale, varlen=varlen)
        windowed = partial(varlen, segments=segments, scale=scale)  # type: ignore[call-arg]
        for fast, mask, key_heads in [(packed, reference.shared_prompt_mask(groups), 2), (windowed, window_mask, 4)]:
            shapes = [(len(mask), heads, size) for heads in (4, key_heads, key_heads)]
            plain = partial(reference.masked_attention, mask=mask, scale=scale)
            errors += _errors(fast, plain, shapes, device, dtype)
    return _worst(errors)


def decoding_error(matmul: Matmul, device: torch.device, dtype: torch.dtype) -> float:
    """Decodes three tokens in two rows of one prompt and one row of another."""
    groups, generator = [(11, [3, 3]), (5, [3])], torch.Generator().manual_seed(0)
    values = [torch.randn(25, heads, 64, generator=generator).to(dtype) for heads in (4, 2, 2)]
    exact = [each.double() for each in values]
    expected = reference.masked_attention(exact[0], exact[1], exact[2], reference.shared_prompt_mask(groups), 0.125)
    query, key, value = (each.to(device) for each in values)
    prompts, errors = [*range(11), *range(17, 22)], []
    cache = DecodeCache([(key[prompts], value[prompts])], [11, 5], matmul)
    cache.select(torch.tensor([0, 0, 1], device=device))
    for rows in [11, 14, 22], [12, 15, 23], [13, 16, 24]:
        errors.append(
            reference.relative_error(cache.attend(0, query[rows], key[rows], value[rows], 0.125), expected[rows])
        )
    return _worst(errors)


def loss_error(softmax: Softmax, device: torch.device, dtype: torch.dtype) -> float:
    """The worst relative error of the loss and its gradients."""
    rows, size, vocabulary = 19, 32, 5003
    bans = torch.zeros(vocabulary, dtype=torch.int8)
    bans[4000:], bans[2000:3000] = BANNED, BANNED_EARLY

    def tokens(device: torch.device) -> Tokens:
        ids = torch.arange(rows, device=device) * 101
        return Tokens(ids, (ids % 2).to(torch.int8), bans.to(device), temperature=3.0)

    def loss(logprobs: Tensor, entropy: Tensor, _: slice) -> Tensor:
        return logprobs.square() - 30 * entropy  # so that both parts of the gradient are of a size

    def fast(hidden: Tensor, weight: Tensor) -> Tensor:
        return fused_loss(hidden, weight, tokens(device), loss, softmax, chunk=8).loss

    def plain(hidden: Tensor, weight: Tensor) -> Tensor:
        return loss(*reference.logprobs_and_entropy(hidden @ weight.T, tokens(hidden.device)), slice(None)).sum()

    return _worst(_errors(fast, plain, [(rows, size), (vocabulary, size)], device, dtype))


def _errors(
    fast: Callable[..., Tensor],
    plain: Callable[..., Tensor],
    shapes: Sequence[tuple[int, ...]],
    device: torch.device,
    dtype: torch.dtype,
) -> list[float]:
    generator = torch.Generator().manual_seed(0)
    values = [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]
    inputs = [value.to(device, copy=True).requires_grad_() for value in values]
    exact_inputs = [value.double().requires_grad_() for value in values]
    with torch.enable_grad():
        output, exact = fast(*inputs), plain(*exact_inputs)
    upstream = torch.randn(exact.shape, generator=generator).to(dtype)
    found = output, *torch.autograd.grad(output, inputs, upstream.to(output))
    expected = exact, *torch.autograd.grad(exact, exact_inputs, upstream.double())
    return [reference.relative_error(*pair) for pair in zip(found, expected, strict=True)]


def _worst(errors: list[float]) -> float:
    return float(torch.tensor(errors).max())  # unlike the built-in max, keeps a NaN
