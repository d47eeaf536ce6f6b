"""Quicker ways to the same results, for single layers of a transformers model."""

from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mmrl_kernels.linear import has_onednn, linear


def speed_up_layers(model: nn.Module, device: torch.device) -> None:
    for module in model.modules():
        forward: Any = None
        if type(module) is nn.Linear and device.type == "cpu" and has_onednn(module.weight):
            forward = _linear
        elif type(module) is nn.Conv3d and module.kernel_size == module.stride:
            forward = _patch_embedding
        elif type(module).__name__.endswith("RMSNorm") and device.type == "cuda":
            forward = _rms_norm
        elif getattr(module, "lora_A", None):
            forward = _adapted
        if forward:
            module.forward = MethodType(forward, module)


def _linear(module: Any, rows: Tensor) -> Tensor:
    return linear(rows, module.weight, module.bias)


def _patch_embedding(module: Any, patches: Tensor) -> Tensor:
    """Qwen convolves each patch with a kernel of its own size, which some builds of torch do very slowly."""
    return linear(patches.flatten(1), module.weight.flatten(1), module.bias)


def _rms_norm(module: Any, rows: Tensor) -> Tensor:
    """One kernel in place of eight."""
    return F.rms_norm(rows, rows.shape[-1:], module.weight, module.variance_epsilon)


def _adapted(module: Any, rows: Tensor) -> Tensor:
    """peft's forward, less the checks for features that mmrl never turns on."""
    output: Tensor = module.base_layer(rows)
    if module.disable_adapters:
        return output
    down, up, scale = module.lora_A["default"], module.lora_B["default"], module.scaling["default"]
    if torch.is_inference_mode_enabled():  # decoding, where each call costs more than its arithmetic
        output.view(-1, output.shape[-1]).addmm_(rows.flatten(0, -2) @ down.weight.T, up.weight.T, alpha=scale)
        return output
    return output.add(up(down(rows)), alpha=scale)


def skip_unread_rows(last_layer: Any) -> None:
    """Runs the last MLP only on the rows that the language model's caller names as `read=`. The others are wrong."""
    last_layer.register_forward_pre_hook(_note_rows, with_kwargs=True)
    last_layer.mlp.register_forward_pre_hook(_take_rows)
    last_layer.mlp.register_forward_hook(_put_rows_back)


def _note_rows(layer: Any, arguments: tuple[Tensor, ...], options: dict[str, Any]) -> None:
    layer.mlp.read, layer.mlp.whole_shape = options.get("read"), arguments[0].shape


def _take_rows(mlp: Any, arguments: tuple[Tensor, ...]) -> Tensor | None:
    return None if mlp.read is None else arguments[0].index_select(1, mlp.read)


def _put_rows_back(mlp: Any, _: tuple[Tensor, ...], output: Tensor) -> Tensor | None:
    return None if mlp.read is None else output.new_zeros(mlp.whole_shape).index_copy(1, mlp.read, output)
