"""Picks the fastest kernels that work on this device, by running each against its reference."""

import importlib.metadata
import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from mmrl_kernels.accuracy import attention_error, decoding_error, loss_error
from mmrl_kernels.linear import has_onednn, onednn_fault
from mmrl_kernels.matmul import Matmul, wide_matmul, widened_matmul
from mmrl_kernels.softmax import Softmax, TorchSoftmax
from mmrl_kernels.varlen import Varlen, flash_attn_varlen, sdpa_varlen, torch_varlen, torch_varlen_ungrouped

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
