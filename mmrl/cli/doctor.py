"""What this machine will use, and why."""

import importlib.metadata
import platform
from collections.abc import Iterator

import torch

from mmrl.core.errors import install_command, is_installed
from mmrl.distributed.launch import process_count
from mmrl.models.loading import pick_device, pick_dtype
from mmrl_kernels.selection import select_kernels

_PACKAGES = "mmrl", "torch", "transformers", "peft", "triton", "flash-attn", "flash-attn-3", "deepspeed", "vllm", "av"


def diagnose() -> Iterator[tuple[str, str]]:
    yield "python", platform.python_version()
    for package in _PACKAGES:
        try:
            yield package, importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            yield package, "not installed"
    device = pick_device()
    dtype = pick_dtype("auto", device)
    kernels = select_kernels(device, dtype)
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        yield "device", f"{card.name}, {card.total_memory / 2**30:.0f} GiB"
        attention = others = "the fastest that matches its reference here"
    else:
        reason = "torch finds no CUDA device" if torch.version.cuda else "this build of torch has no CUDA"
        yield "device", f"{device.type} with {torch.get_num_threads()} threads, because {reason}"
        attention, others = "flash kernels need a CUDA device", "Triton needs a CUDA device"
    if dtype == torch.bfloat16:
        yield "precision", "bfloat16, with float32 master weights"
    else:
        yield "precision", "float32, because bfloat16 pays only on a CUDA device that has it"
    yield "attention", f"{kernels.attention}: {attention}"
    for kind in "loss", "layers", "decoding", "sampling":
        yield kind, f"{getattr(kernels, kind)}: {others}"
    yield from (("warning", reason) for reason in kernels.fallbacks)
    if device.type != "cuda":
        yield "rollout", "built-in, because vLLM pays only on a GPU"
    elif is_installed("vllm"):
        yield "rollout", "vLLM"
    else:
        yield "rollout", f"built-in, because vLLM is not installed: {install_command('vllm')}"
    if (processes := process_count(None)) == 1:
        yield "processes", "1"
    elif is_installed("deepspeed"):
        yield "processes", f"{processes}, under ZeRO-2, or plain data parallelism with LoRA"
    else:
        yield "processes", f"{processes}, unsharded, because DeepSpeed is not installed: {install_command('deepspeed')}"
