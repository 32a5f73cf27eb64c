"""Kernels that cast operands to FP8 and back, with the bits of `ep.gemm.quantized`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ep.gemm.portable.passes import grid_of
from ep.gemm.portable.tiling import span
from ep.gemm.quantized import FP8_BLOCK, LEAST_MAGNITUDE, Fp8Columns, Fp8Rows, Fp8Weights

_HEIGHT = 32  # rows of a tile that is one block wide
_WIDTH = 64  # columns of a tile that is one block high
_BLOCK = tl.constexpr(FP8_BLOCK)
_LEAST = tl.constexpr(LEAST_MAGNITUDE)
_TINY = tl.constexpr(torch.finfo(torch.float32).tiny)


def convert_rows(plain: Tensor, rows: Fp8Rows, offsets: Tensor, *, to_fp8: bool) -> None:
    count, width = plain.shape
    with torch.cuda.device_of(plain):
        _convert_rows[grid_of(-(-count // _HEIGHT) * rows.scales.shape[1], plain.device)](
            *(plain, rows.values, rows.scales, offsets, len(offsets) - 1, width),
            *(plain.stride(0), rows.values.stride(0), *rows.scales.stride()),
            *(to_fp8, torch.finfo(rows.values.dtype).max, _HEIGHT),
        )


def cast_columns(x: Tensor | Fp8Rows, offsets: Tensor, out: Fp8Columns) -> None:
    (blocks, width), experts = out.scales.shape, len(offsets) - 1
    values, scales = (x, None) if isinstance(x, Tensor) else (x.values, x.scales)
    with torch.cuda.device_of(values):
        _cast_columns[grid_of(blocks * -(-width // _WIDTH), values.device)](
            *(values, scales, out.values, out.scales, offsets, experts, width, values.stride(0)),
            *((0, 0) if scales is None else scales.stride()),
            *(torch.finfo(out.values.dtype).max, max(1 << (experts - 1).bit_length(), 128), _WIDTH),
        )


def cast_weights(weights: Tensor, out: Fp8Weights, only_if: Tensor | None) -> None:
    with torch.cuda.device_of(weights):
        _cast_weights[grid_of(out.scales.numel(), weights.device)](
            *(weights, out.values, out.scales, only_if, *weights.shape, *weights.stride()),
            torch.finfo(out.values.dtype).max,
            num_warps=8,
        )


@triton.jit
def _largest(values: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """Of their magnitudes. NaN counts as infinity."""
    bits = tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF, AXIS, keep_dims=True)
    return tl.minimum(bits, 0x7F800000).to(tl.float32, bitcast=True)


@triton.jit
def _scaled(values: tl.tensor, AXIS: tl.constexpr, LARGEST: tl.constexpr) -> tl.tensor:
    """The values over their scales, which are powers of two, and those."""
    exact = tl.div_rn(tl.maximum(_largest(values, AXIS), _LEAST), LARGEST)
    bits = (exact.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000
    inverses = (0x7F000000 - bits).to(tl.float32, bitcast=True)
    return values * inverses, bits.to(tl.float32, bitcast=True)


@triton.jit(do_not_specialize=["offsets", "experts", "scale_stride", "scale_step"])
def _convert_rows(
    plain: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    experts: tl.tensor,
    width: tl.tensor,
    plain_stride: tl.tensor,
    values_stride: tl.tensor,
    scale_stride: tl.tensor,
    scale_step: tl.tensor,
    TO_FP8: tl.constexpr,
    LARGEST: tl.constexpr,
    HEIGHT: tl.constexpr,
) -> None:
    start, end, blocks = tl.load(offsets), tl.load(offsets + experts), tl.cdiv(width, _BLOCK)
    for tile in range(tl.program_id(0), tl.cdiv(end - start, HEIGHT) * blocks, tl.num_programs(0)):
        rows = (start + span(tile // blocks, HEIGHT)[:, None]).to(tl.int64)
        columns = span(tile % blocks, _BLOCK)[None, :]
        real = (rows < end) & (columns < width)
        wide, narrow = (
            plain + rows * plain_stride + columns,
            values + rows * values_stride + columns,
        )
        own_scales = scales + rows * scale_stride + tl.cast(tile % blocks, tl.int64) * scale_step
        if TO_FP8:
            scaled, factors = _scaled(tl.load(wide, real, 0.0).to(tl.float32), 1, LARGEST)
            tl.store(narrow, scaled.to(values.dtype.element_ty), real)
            tl.store(own_scales, factors, rows < end)
        else:
            exact = tl.load(narrow, real, 0.0).to(tl.float32) * tl.load(own_scales, rows < end)
            tl.store(wide, exact.to(plain.dtype.element_ty), real)


@triton.jit(do_not_specialize=["offsets", "experts", "scale_stride", "scale_step"])
def _cast_columns(
    x: tl.tensor,
    x_scales: tl.tensor,  # or None
    values: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    experts: tl.tensor,
    width: tl.tensor,
    x_stride: tl.tensor,
    scale_stride: tl.tensor,
    scale_step: tl.tensor,
    LARGEST: tl.constexpr,
    EXPERTS: tl.constexpr,  # a power of two, at least `experts`
    WIDTH: tl.constexpr,
) -> None:
    ids = tl.arange(0, EXPERTS)
    first_blocks = tl.load(offsets + ids, ids < experts, 0) // _BLOCK + ids
    blocks, parts = tl.load(offsets + experts) // _BLOCK + experts, tl.cdiv(width, WIDTH)
    for tile in range(tl.program_id(0), blocks * parts, tl.num_programs(0)):
        block = tile // parts
        expert = tl.sum(((first_blocks <= block) & (ids < experts)).to(tl.int32), 0) - 1
        start, end = tl.load(offsets + expert), tl.load(offsets + expert + 1)
        first = start + (block - start // _BLOCK - expert) * _BLOCK
        if (first < end) | (first == start):
            within, columns = tl.arange(0, _BLOCK)[:, None], span(tile % parts, WIDTH)[None, :]
            rows = (first + within).to(tl.int64)
            real = (rows < end) & (columns < width)
            wide = tl.load(x + rows * x_stride + columns, real, 0.0).to(tl.float32)
            if x_scales is not None:
                own = tl.cast(tile % parts * WIDTH // _BLOCK, tl.int64) * scale_step
                wide *= tl.load(x_scales + rows * scale_stride + own, rows < end, 0.0)
            scaled, factors = _scaled(wide, 0, LARGEST)
            lines = tl.cast(block, tl.int64) * width + columns
            narrow = scaled.to(values.dtype.element_ty)
            tl.store(values + lines * _BLOCK + within, narrow, columns < width)
            tl.store(scales + lines, factors, columns < width)


@triton.jit(do_not_specialize=["experts"])
def _cast_weights(
    weights: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    only_if: tl.tensor,  # or None
    experts: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    expert_stride: tl.tensor,
    output_stride: tl.tensor,
    input_stride: tl.tensor,
    LARGEST: tl.constexpr,
) -> None:
    across, down = tl.cdiv(inputs, _BLOCK), tl.cdiv(outputs, _BLOCK)
    blocks = experts * down * across
    if only_if is not None:
        blocks *= tl.load(only_if).to(tl.int32)
    for block in range(tl.program_id(0), blocks, tl.num_programs(0)):
        expert = tl.cast(block // across // down, tl.int64)
        rows = span(block // across % down, _BLOCK)[:, None].to(tl.int64)
        columns = span(block % across, _BLOCK)[None, :].to(tl.int64)
        real = (rows < outputs) & (columns < inputs)
        places = expert * expert_stride + rows * output_stride + columns * input_stride
        wide = tl.load(weights + places, real, 0.0).to(tl.float32)
        scale = tl.maximum(tl.div_rn(tl.max(_largest(wide, 1)), LARGEST), _TINY)
        scaled = tl.clamp(tl.div_rn(wide, scale), -LARGEST, LARGEST)
        narrow = scaled.to(values.dtype.element_ty)
        tl.store(values + (expert * outputs + rows) * inputs + columns, narrow, real)
        tl.store(scales + block, scale)
