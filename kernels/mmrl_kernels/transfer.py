"""Copies from host memory that do not make the host wait for the GPU."""

import torch
from torch import Tensor


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Moves a tensor to the device. A plain `.to(device)` would first wait for every kernel that is queued."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
