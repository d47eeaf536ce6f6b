"""Picks the fastest kernels that work on this device, by running each against its reference."""

import importlib.metadata
import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from mmrl_kernels import reference
from mmrl_kernels.decode import DecodeCache
from mmrl_kernels.fused_head import fused_loss
from mmrl_kernels.linear import has_onednn, onednn_fault
from mmrl_kernels.matmul import Matmul, wide_matmul, widened_matmul
from mmrl_kernels.shared_prompt import Layout, shared_prompt_attention
from mmrl_kernels.softmax import BANNED, BANNED_EARLY, Softmax, Tokens, TorchSoftmax
from mmrl_kernels.varlen import Segments, Varlen, flash_attn_varlen, sdpa_varlen, torch_varlen, torch_varlen_ungrouped

VARLEN: dict[str, Varlen] = {
    "flash-attn": flash_attn_varlen,
    "torch varlen": torch_varlen,
    "torch varlen with repeated keys": torch_varlen_ungrouped,
    "SDPA": sdpa_varlen,
}
DECODING: dict[str, Matmul] = {"16-bit decoding": wide_matmul, "fp32 decoding": widened_matmul}
# Rounding to bf16 alone gives about 0.004; a wrong mask or a wrong formula gives more than 0.1.
TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 2e-2}


@dataclass(frozen=True)
class Kernels:
    attention: str = "SDPA"
    loss: str = "chunked torch"
    decoding: str = "fp32 decoding"
    fallbacks: tuple[str, ...] = ()  # why each faster kernel was passed over; callers must show these

    @property
    def varlen(self) -> Varlen:
        return VARLEN[self.attention]

    @property
    def decoding_matmul(self) -> Matmul:
        return DECODING[self.decoding]

    @property
    def softmax(self) -> Softmax:
        return _softmax(self.loss)


def select_kernels(device: torch.device, dtype: torch.dtype, head_sizes: Sequence[int] = (128,)) -> Kernels:
    if device.type != "cuda":
        fault = onednn_fault() if has_onednn(torch.empty(0, device=device, dtype=dtype)) else None
        return Kernels(fallbacks=(f"oneDNN is not used: {fault}",) if fault else ())
    attention = ["flash-attn"] * bool(importlib.util.find_spec("flash_attn")) + [
        "torch varlen",
        "torch varlen with repeated keys",
    ]
    return try_kernels(attention, ["Triton"], device, dtype, head_sizes)


def try_kernels(
    attention: Sequence[str], loss: Sequence[str], device: torch.device, dtype: torch.dtype, head_sizes: Sequence[int]
) -> Kernels:
    """The first candidate of each kind that matches its reference, or else the plain torch one."""
    fallbacks = []

    def first_sound(candidates: Sequence[str], plain: str, measure: Callable[[str], float]) -> str:
        for name in candidates:
            try:
                error = measure(name)
            except ImportError as failure:
                fallbacks.append(f"{name} is not used: {_import_advice(name, failure)}")
            except Exception as failure:  # compilers and drivers fail in many ways
                fallbacks.append(f"{name} is not used: it failed with {type(failure).__name__}: {failure}")
            else:
                if error <= TOLERANCE[dtype]:
                    return name
                fallbacks.append(f"{name} is not used: it differs from its reference by {error:.2g}")
        return plain

    chosen = (
        first_sound(
            attention, Kernels.attention, lambda name: attention_error(VARLEN[name], device, dtype, head_sizes)
        ),
        first_sound(loss, Kernels.loss, lambda name: loss_error(_softmax(name), device, dtype)),
        first_sound(["16-bit decoding"], Kernels.decoding, lambda name: decoding_error(DECODING[name], device, dtype)),
    )
    return Kernels(*chosen, tuple(fallbacks))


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


def _softmax(name: str) -> Softmax:
    if name == "Triton":
        from mmrl_kernels.triton_softmax import TritonSoftmax

        return TritonSoftmax()
    return TorchSoftmax()


def _import_advice(name: str, failure: ImportError) -> str:
    try:
        version = importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return f"it cannot be imported ({failure})"
    return (
        f"version {version} is installed but does not load beside torch {torch.__version__} ({failure}). "
        f"Rebuild it for this torch: pip install --force-reinstall --no-deps --no-build-isolation --no-cache-dir {name}"
    )
