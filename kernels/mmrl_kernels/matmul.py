"""Matrix products whose result is never rounded to 16 bits."""

import torch
from torch import Tensor

from mmrl_kernels.linear import matmul


def _has_wide_output(operand: Tensor) -> bool:
    return operand.is_cuda and operand.dtype in (torch.float16, torch.bfloat16)


def grouped_mm_waits(device: torch.device, dtype: torch.dtype) -> bool:
    """Tells whether torch's `grouped_mm` loops over the groups on the host, for lack of a kernel on this GPU."""
    if device.type != "cuda":
        return False
    return dtype != torch.bfloat16 or torch.cuda.get_device_capability(device)[0] not in (9, 10)


def widen(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def wide_matmul(left: Tensor, right: Tensor) -> Tensor:
    """Multiplies two matrices, and returns the result in fp32 or wider."""
    if _has_wide_output(left):
        return torch.mm(left, right, out_dtype=torch.float32)
    return matmul(widen(left), widen(right))


def add_matmul_(total: Tensor, left: Tensor, right: Tensor) -> None:
    """`total += left @ right`, where `total` is fp32 or wider."""
    if _has_wide_output(left):
        torch.addmm(total, left, right, out_dtype=torch.float32, out=total)
    else:
        total.addmm_(widen(left), widen(right))
