"""The elementwise kernels in Triton. Each reads its inputs once, computes in fp32 and writes its outputs once."""

# Triton reads these annotations itself, and its decorator has no types.
# mypy: disable-error-code="untyped-decorator"

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmrl_kernels import rounding
from mmrl_kernels.elementwise import NormOutput, Rotary

_TILE = 2048  # elements that one program works on at a time
_MOST_PARTIAL_SUMS = 512  # of a norm's weight gradient; enough programs to fill any GPU
_CUT_BITS = tl.constexpr(rounding.CUT_BITS)
_CUT_MASK = tl.constexpr(rounding.CUT_MASK)
_QUIET_NAN = tl.constexpr(rounding.QUIET_NAN)
_HALF_A_STEP = tl.constexpr(rounding.HALF_A_STEP)
_WIDEST_STEP = tl.constexpr(rounding.WIDEST_STEP)
_GOLDEN_RATIO = tl.constexpr(rounding.GOLDEN_RATIO)


@triton.jit(do_not_specialize=["row_count"])
def norm_kernel(
    rows: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    normed: tl.tensor,
    summed: tl.tensor,
    inverse_rms: tl.tensor,
    row_count: tl.int32,
    eps: tl.float32,
    WIDTH: tl.constexpr,
    HAS_RESIDUAL: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    column = tl.arange(0, BLOCK_WIDTH)
    offsets = row[:, None] * WIDTH + column[None, :]
    inside = (row < row_count)[:, None] & (column < WIDTH)[None, :]
    values = tl.load(rows + offsets, mask=inside, other=0.0).to(tl.float32)
    if HAS_RESIDUAL:
        values += tl.load(residual + offsets, mask=inside, other=0.0).to(tl.float32)
        # The norm is of the rounded sum, since that is what the backward pass reads.
        rounded = values.to(summed.dtype.element_ty)
        tl.store(summed + offsets, rounded, mask=inside)
        values = rounded.to(tl.float32)
    inverse = tl.rsqrt(tl.sum(values * values, axis=1) / WIDTH + eps)
    gain = tl.load(weight + column, mask=column < WIDTH, other=0.0).to(tl.float32)
    tl.store(normed + offsets, values * inverse[:, None] * gain[None, :], mask=inside)
    tl.store(inverse_rms + row, inverse, mask=row < row_count)


@triton.jit(do_not_specialize=["row_count"])
def norm_backward_kernel(
    d_normed: tl.tensor,
    d_summed: tl.tensor,
    summed: tl.tensor,
    inverse_rms: tl.tensor,
    weight: tl.tensor,
    d_rows: tl.tensor,
    d_weight_parts: tl.tensor,
    row_count: tl.int32,
    WIDTH: tl.constexpr,
    HAS_RESIDUAL: tl.constexpr,
    TRAINS_WEIGHT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    column = tl.arange(0, BLOCK_WIDTH)
    d_gain = tl.zeros((BLOCK_ROWS, BLOCK_WIDTH), tl.float32)
    for first_row in range(program * BLOCK_ROWS, row_count, tl.num_programs(0) * BLOCK_ROWS):
        row = first_row + tl.arange(0, BLOCK_ROWS).to(tl.int64)
        offsets = row[:, None] * WIDTH + column[None, :]
        inside = (row < row_count)[:, None] & (column < WIDTH)[None, :]
        inverse = tl.load(inverse_rms + row, mask=row < row_count, other=0.0)[:, None]
        unit = tl.load(summed + offsets, mask=inside, other=0.0).to(tl.float32) * inverse
        upstream = tl.load(d_normed + offsets, mask=inside, other=0.0).to(tl.float32)
        gain = tl.load(weight + column, mask=column < WIDTH, other=0.0).to(tl.float32)
        d_unit = upstream * gain[None, :]
        along_unit = tl.sum(d_unit * unit, axis=1)[:, None] / WIDTH
        gradient = (d_unit - unit * along_unit) * inverse
        if HAS_RESIDUAL:
            gradient += tl.load(d_summed + offsets, mask=inside, other=0.0).to(tl.float32)
        tl.store(d_rows + offsets, gradient, mask=inside)
        if TRAINS_WEIGHT:
            d_gain += upstream * unit
    if TRAINS_WEIGHT:
        tl.store(d_weight_parts + program * WIDTH + column, tl.sum(d_gain, axis=0), mask=column < WIDTH)


@triton.jit(do_not_specialize=["head_count"])
def rotate_kernel(
    heads: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    rotated: tl.tensor,
    head_count: tl.int32,
    sign: tl.float32,
    TOKEN_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
) -> None:
    """Counts the heads of all tokens in one sequence, so that a program is full however few heads a token has."""
    head = (tl.program_id(0).to(tl.int64) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[:, None]
    column = tl.arange(0, BLOCK_HALF)[None, :]
    token = head // HEADS
    inside = (head < head_count) & (column < HALF)
    source = heads + token * TOKEN_STRIDE + head % HEADS * 2 * HALF + column
    first = tl.load(source, mask=inside, other=0.0).to(tl.float32)
    second = tl.load(source + HALF, mask=inside, other=0.0).to(tl.float32)
    cosine = tl.load(cos + token * 2 * HALF + column, mask=inside, other=0.0).to(tl.float32)
    sine = tl.load(sin + token * 2 * HALF + column, mask=inside, other=0.0).to(tl.float32) * sign
    target = rotated + head * 2 * HALF + column
    tl.store(target, first * cosine - second * sine, mask=inside)
    tl.store(target + HALF, second * cosine + first * sine, mask=inside)


@triton.jit
def _tile(
    row_count: tl.int32, WIDTH: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns this program's rows and columns in the grid of `_pieces_of_rows`, and the mask of those that exist."""
    row = (tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS))[:, None]
    column = (tl.program_id(1) * BLOCK_WIDTH + tl.arange(0, BLOCK_WIDTH))[None, :]
    return row, column, (row < row_count) & (column < WIDTH)


@triton.jit(do_not_specialize=["row_count"])
def swiglu_kernel(
    gate: tl.tensor,
    up: tl.tensor,
    output: tl.tensor,
    row_count: tl.int32,
    ROW_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    row, column, inside = _tile(row_count, WIDTH, BLOCK_ROWS, BLOCK_WIDTH)
    gates = tl.load(gate + row * ROW_STRIDE + column, mask=inside, other=0.0).to(tl.float32)
    ups = tl.load(up + row * ROW_STRIDE + column, mask=inside, other=0.0).to(tl.float32)
    tl.store(output + row * WIDTH + column, gates * tl.sigmoid(gates) * ups, mask=inside)


@triton.jit(do_not_specialize=["row_count"])
def swiglu_backward_kernel(
    d_output: tl.tensor,
    gate: tl.tensor,
    up: tl.tensor,
    d_gate: tl.tensor,
    d_up: tl.tensor,
    row_count: tl.int32,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    row, column, inside = _tile(row_count, WIDTH, BLOCK_ROWS, BLOCK_WIDTH)
    offsets = row * WIDTH + column
    upstream = tl.load(d_output + offsets, mask=inside, other=0.0).to(tl.float32)
    gates = tl.load(gate + offsets, mask=inside, other=0.0).to(tl.float32)
    ups = tl.load(up + offsets, mask=inside, other=0.0).to(tl.float32)
    sigmoid = tl.sigmoid(gates)
    tl.store(d_gate + offsets, upstream * ups * sigmoid * (1 + gates * (1 - sigmoid)), mask=inside)
    tl.store(d_up + offsets, upstream * gates * sigmoid, mask=inside)


@triton.jit(do_not_specialize=["row_count"])
def add_update_kernel(
    output: tl.tensor,
    update: tl.tensor,
    summed: tl.tensor,
    row_count: tl.int32,
    scale: tl.float32,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    row, column, inside = _tile(row_count, WIDTH, BLOCK_ROWS, BLOCK_WIDTH)
    offsets = row * WIDTH + column
    outputs = tl.load(output + offsets, mask=inside, other=0.0).to(tl.float32)
    scaled = scale * tl.load(update + offsets, mask=inside, other=0.0).to(tl.float32)
    noise = ((outputs.to(tl.int32, bitcast=True) >> _CUT_BITS) * _GOLDEN_RATIO) & _CUT_MASK
    noise = tl.where(tl.abs(scaled) > tl.abs(outputs) * _WIDEST_STEP, _HALF_A_STEP, noise)
    bits = (tl.minimum((outputs + scaled).to(tl.int32, bitcast=True), _QUIET_NAN) + noise) >> _CUT_BITS << _CUT_BITS
    tl.store(summed + offsets, bits.to(tl.float32, bitcast=True), mask=inside)


class TritonElementwise:
    """Launches one kernel for each call, and one more to add up a norm's weight gradient."""

    def norm(self, rows: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> NormOutput:
        rows = rows.contiguous()
        count, width = rows.shape
        tile = _whole_rows(width)
        normed = torch.empty_like(rows)
        summed = rows if residual is None else torch.empty_like(rows)
        inverse_rms = rows.new_empty(count, dtype=torch.float32)
        addend = rows if residual is None else residual.contiguous()
        norm_kernel[(triton.cdiv(count, tile["BLOCK_ROWS"]),)](
            rows, addend, weight, normed, summed, inverse_rms, count, eps, width, residual is not None, **tile
        )
        return NormOutput(normed, summed, inverse_rms)

    def norm_backward(
        self,
        d_normed: Tensor,
        d_summed: Tensor | None,
        summed: Tensor,
        inverse_rms: Tensor,
        weight: Tensor,
        trains_weight: bool,
    ) -> tuple[Tensor, Tensor | None]:
        count, width = summed.shape
        tile = _whole_rows(width)
        programs = min(triton.cdiv(count, tile["BLOCK_ROWS"]), _MOST_PARTIAL_SUMS)
        d_normed = d_normed.contiguous()
        d_rows = torch.empty_like(summed)
        d_weight_parts = inverse_rms.new_empty(programs, width)
        norm_backward_kernel[(programs,)](
            d_normed,
            d_normed if d_summed is None else d_summed.contiguous(),
            summed,
            inverse_rms,
            weight,
            d_rows,
            d_weight_parts,
            count,
            WIDTH=width,
            HAS_RESIDUAL=d_summed is not None,
            TRAINS_WEIGHT=trains_weight,
            **tile,
        )
        return d_rows, d_weight_parts.sum(0).to(weight.dtype) if trains_weight else None

    def rotate(self, heads: Tensor, rotary: Rotary, inverse: bool = False) -> Tensor:
        tokens, head_count, size = heads.shape
        if heads.stride()[1:] != (size, 1):
            heads = heads.contiguous()
        rotated = heads.new_empty(heads.shape)
        block_half = triton.next_power_of_2(size // 2)
        block_heads = max(1, _TILE // (2 * block_half))
        rotate_kernel[(triton.cdiv(tokens * head_count, block_heads),)](
            heads,
            rotary.cos.contiguous(),
            rotary.sin.contiguous(),
            rotated,
            tokens * head_count,
            -1.0 if inverse else 1.0,
            TOKEN_STRIDE=heads.stride(0),
            HEADS=head_count,
            HALF=size // 2,
            BLOCK_HEADS=block_heads,
            BLOCK_HALF=block_half,
        )
        return rotated

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        # The two halves of a joined product are read where they lie.
        if gate.stride() != up.stride() or gate.stride(1) != 1:
            gate = gate.contiguous()
            up = up.contiguous()
        count, width = gate.shape
        output = gate.new_empty(count, width)
        grid, tile = _pieces_of_rows(count, width)
        swiglu_kernel[grid](gate, up, output, count, gate.stride(0), width, **tile)
        return output

    def swiglu_backward(self, d_output: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
        count, width = gate.shape
        d_gate = gate.new_empty(count, width)
        d_up = gate.new_empty(count, width)
        grid, tile = _pieces_of_rows(count, width)
        swiglu_backward_kernel[grid](
            d_output.contiguous(), gate.contiguous(), up.contiguous(), d_gate, d_up, count, width, **tile
        )
        return d_gate, d_up

    def add_update(self, output: Tensor, update: Tensor, scale: float) -> Tensor:
        count, width = output.shape[:-1].numel(), output.shape[-1]
        summed = output.new_empty(output.shape)
        grid, tile = _pieces_of_rows(count, width)
        add_update_kernel[grid](output.contiguous(), update.contiguous(), summed, count, scale, width, **tile)
        return summed


def _whole_rows(width: int) -> dict[str, int]:
    """Returns the launch options of a kernel that needs a whole row in one program."""
    block_width = triton.next_power_of_2(width)
    warps = min(16, max(4, block_width // 512))
    return {"BLOCK_ROWS": max(1, _TILE // block_width), "BLOCK_WIDTH": block_width, "num_warps": warps}


def _pieces_of_rows(count: int, width: int) -> tuple[tuple[int, int], dict[str, int]]:
    """Returns the grid and the launch options of a kernel whose elements are independent."""
    block_width = min(triton.next_power_of_2(width), _TILE // 2)
    block_rows = _TILE // block_width
    grid = triton.cdiv(count, block_rows), triton.cdiv(width, block_width)
    return grid, {"BLOCK_ROWS": block_rows, "BLOCK_WIDTH": block_width}
