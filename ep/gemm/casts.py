"""Passes that cast a GEMM's operands to FP8, and back. Surplus rows are neither read nor written.

`dtype` is the device's e4m3 type.
"""

import torch
from torch import Tensor

from ep._base.backends import NATIVE_DTYPES, load_fp8_casts
from ep._core import FP8_SAMPLE_STEP
from ep.gemm.problems import Groups
from ep.gemm.quantized import FP8_BLOCK, Fp8Columns, Fp8Rows, Fp8Weights


def empty_packed(like: Tensor, rows: int, inputs: int) -> Tensor:
    """For `Fp8Rows.of_packed`."""
    return like.new_empty((rows, Fp8Rows.packed_bytes(inputs)), dtype=torch.uint8)


def packed(rows: Fp8Rows) -> Tensor:
    out = empty_packed(rows.values, *rows.shape)
    views = Fp8Rows.of_packed(out, rows.shape[1], rows.values.dtype)
    views.values.copy_(rows.values)
    views.scales.copy_(rows.scales)
    return out


def cast_to_packed(x: Tensor, groups: Groups, dtype: torch.dtype) -> Tensor:
    out = empty_packed(x, *x.shape)
    cast_rows(x, groups, Fp8Rows.of_packed(out, x.shape[1], dtype))
    return out


def to_rows(x: Tensor, groups: Groups, dtype: torch.dtype) -> Fp8Rows:
    return Fp8Rows.of_packed(cast_to_packed(x, groups, dtype), x.shape[1], dtype)


def cast_rows(x: Tensor, groups: Groups, out: Fp8Rows) -> None:
    load_fp8_casts(x.device).to_rows(_by_row(x), groups.offsets, out.values, out.scales)


def dequantize_rows(rows: Fp8Rows, groups: Groups, plain: torch.dtype) -> Tensor:
    out = rows.values.new_empty(rows.shape, dtype=plain)
    load_fp8_casts(out.device).from_rows(rows.values, rows.scales, groups.offsets, out)
    return out


def to_columns(x: Tensor | Fp8Rows, groups: Groups, dtype: torch.dtype) -> Fp8Columns:
    (rows, width), offsets = x.shape, groups.offsets
    experts = offsets.shape[0] - 1
    shape = (rows // FP8_BLOCK + experts if experts else 0), width
    values = offsets.new_empty((*shape, FP8_BLOCK), dtype=dtype)
    scales = offsets.new_empty(shape, dtype=torch.float32)
    source, its_scales = (_by_row(x), None) if isinstance(x, Tensor) else (x.values, x.scales)
    load_fp8_casts(values.device).to_columns(source, its_scales, offsets, values, scales)
    return Fp8Columns(values, scales)


def to_weights(weights: Tensor, dtype: torch.dtype, sample: Tensor | None = None) -> Fp8Weights:
    """Contiguous, however `weights` lie. It also fills a sample from `empty_sample`."""
    experts, *sizes = weights.shape
    blocks = (-(-size // FP8_BLOCK) for size in sizes)
    scales = weights.new_empty((experts, *blocks), dtype=torch.float32)
    values = weights.new_empty(weights.shape, dtype=dtype)
    load_fp8_casts(values.device).to_weights(_either_way(weights), values, scales, sample, False)
    return Fp8Weights(values, scales)


def empty_sample(weights: Tensor) -> Tensor:
    experts, *sizes = weights.shape
    down, across = (-(-size // FP8_SAMPLE_STEP) for size in sizes)
    return weights.new_zeros(experts * down * across + 1, dtype=torch.int32)


def recast_weights(weights: Tensor, out: Fp8Weights, sample: Tensor) -> None:
    """Only if they differ from their last sample. The host does not wait for that."""
    kernels = load_fp8_casts(weights.device)
    kernels.to_weights(_either_way(weights), out.values, out.scales, sample, True)


def _by_row(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()


def _either_way(weights: Tensor) -> Tensor:
    """Parameters may have any floating-point type, and the kernels read only the rows' types."""
    if weights.dtype not in NATIVE_DTYPES:
        weights = weights.detach().float()
    return weights if weights.stride(1) == 1 else _by_row(weights)
