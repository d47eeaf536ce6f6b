"""Tells a Qwen vision encoder where its patches lie, which it would otherwise work out on the GPU in every call.

Each grid's part is made once on the host, by transformers' own functions.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from transformers import vision_utils

from mmrl_kernels.transfer import upload

Grid = tuple[int, int, int]  # patches in time, down and across
_GRIDS_KEPT = 256


def frame_lengths(grids: Sequence[Grid]) -> list[int]:
    """Returns the patches of each sequence in a layer that sees a whole frame."""
    return [rows * columns for steps, rows, columns in grids for _ in range(steps)]


def window_lengths(config: Any, grids: Sequence[Grid]) -> list[int]:
    """Returns the patches of each sequence in one of Qwen2.5-VL's windowed layers."""
    sizes = config.spatial_merge_size, config.window_size, config.patch_size
    return [length for grid in grids for length in _windows(grid, *sizes)[1]]


def frame_arguments(config: Any, grids: Sequence[Grid], device: torch.device) -> dict[str, Any]:
    lengths = frame_lengths(grids)
    positions = torch.cat([_positions(grid, config.spatial_merge_size) for grid in grids])
    return {
        "position_ids": upload(positions, device),
        "cu_seqlens": _starts(lengths, device),
        "max_seqlen": max(lengths),
    }


def window_arguments(config: Any, grids: Sequence[Grid], device: torch.device) -> dict[str, Any]:
    orders = []
    start = 0
    for grid in grids:
        order, _ = _windows(grid, config.spatial_merge_size, config.window_size, config.patch_size)
        orders.append(order + start)
        start += len(order)
    lengths = window_lengths(config, grids)
    return {
        "window_index": upload(torch.cat(orders), device),
        "cu_window_seqlens": _starts(lengths, device),
        "max_window_seqlen": max(lengths),
    }


def interpolation_arguments(encoder: Any, grids: Sequence[Grid], device: torch.device) -> dict[str, Any]:
    """Says how Qwen3-VL stretches its learned position embeddings over each grid."""
    settings = (
        encoder.num_grid_per_side,
        encoder.interpolation_mode,
        encoder.interpolation_align_corners,
        encoder.spatial_merge_size,
    )
    indices, weights = zip(*(_interpolation(grid, *settings) for grid in grids), strict=True)
    return {"interp_indices": upload(torch.cat(indices), device), "interp_weights": upload(torch.cat(weights), device)}


def _starts(lengths: Sequence[int], device: torch.device) -> Tensor:
    return upload(torch.tensor([0, *accumulate(lengths)], dtype=torch.int32), device)


@lru_cache(maxsize=_GRIDS_KEPT)
def _positions(grid: Grid, merge_size: int) -> Tensor:
    positions: Tensor = vision_utils.get_vision_position_ids(torch.tensor([grid]), merge_size)
    return positions


@lru_cache(maxsize=_GRIDS_KEPT)
def _windows(grid: Grid, merge_size: int, window_size: int, patch_size: int) -> tuple[Tensor, list[int]]:
    order, starts = vision_utils.get_vision_window_index(torch.tensor([grid]), merge_size, window_size, patch_size)
    return order, starts.diff().tolist()


@lru_cache(maxsize=_GRIDS_KEPT)
def _interpolation(grid: Grid, side: int, mode: str, align_corners: bool, merge_size: int) -> tuple[Tensor, Tensor]:
    indices, weights = vision_utils.get_vision_interpolation_indices_and_weights(
        torch.tensor([grid]), side, mode=mode, align_corners=align_corners, spatial_merge_size=merge_size
    )
    return indices, weights
