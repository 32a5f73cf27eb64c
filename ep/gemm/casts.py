"""Passes that cast a GEMM's operands to FP8, and back. Surplus rows are neither read nor written.

`dtype` is the device's e4m3 type.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ep.gemm.portable import require_triton
from ep.gemm.problems import Groups, spans
from ep.gemm.quantized import FP8_BLOCK, Fp8Columns, Fp8Rows, Fp8Weights


def takes_triton(tensor: Tensor) -> bool:
    if not tensor.is_cpu:
        require_triton("layers with precision='fp8'")
    return not tensor.is_cpu and tensor.numel() > 0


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
    if takes_triton(x):
        from ep.gemm.portable import casts

        casts.convert_rows(x, out, groups.offsets, to_fp8=True)
    elif x.numel():
        real = slice(sum(groups.counts()))
        made = Fp8Rows.quantize(x[real], out.values.dtype)
        out.values[real], out.scales[real] = made.values, made.scales


def dequantize_rows(rows: Fp8Rows, groups: Groups, plain: torch.dtype) -> Tensor:
    out = rows.values.new_empty(rows.shape, dtype=plain)
    if takes_triton(out):
        from ep.gemm.portable import casts

        casts.convert_rows(out, rows, groups.offsets, to_fp8=False)
    elif out.numel():
        real = slice(sum(groups.counts()))
        out[real] = rows[real].dequantize(plain)
    return out


def to_columns(x: Tensor | Fp8Rows, groups: Groups, dtype: torch.dtype) -> Fp8Columns:
    (rows, width), offsets = x.shape, groups.offsets
    shape = (rows // FP8_BLOCK + len(offsets) - 1 if len(offsets) > 1 else 0), width
    values = offsets.new_empty((*shape, FP8_BLOCK), dtype=dtype)
    out = Fp8Columns(values, offsets.new_empty(shape, dtype=torch.float32))
    if takes_triton(values):
        from ep.gemm.portable import casts

        casts.cast_columns(x, offsets, out)
        return out
    for expert, own in spans(groups.counts() if values.numel() else ()):
        part, blocks = x[own], Fp8Columns.blocks_of(expert, own)
        wide = part if isinstance(part, Tensor) else part.dequantize(torch.float32)
        padded = F.pad(wide, (0, 0, 0, FP8_BLOCK * (blocks.stop - blocks.start) - len(wide)))
        made = Fp8Rows.quantize(padded.unflatten(0, (-1, FP8_BLOCK)).mT, dtype)
        out.values[blocks], out.scales[blocks] = made.values, made.scales[..., 0]
    return out


def to_weights(weights: Tensor, dtype: torch.dtype) -> Fp8Weights:
    """Contiguous, however `weights` lie."""
    experts, *sizes = weights.shape
    blocks = (-(-size // FP8_BLOCK) for size in sizes)
    scales = weights.new_empty((experts, *blocks), dtype=torch.float32)
    out = Fp8Weights(weights.new_empty(weights.shape, dtype=dtype), scales)
    cast_weights(weights, out)
    return out


def cast_weights(weights: Tensor, out: Fp8Weights, only_if: Tensor | None = None) -> None:
    """`only_if` is a bool on the device, for which the host does not wait."""
    if takes_triton(weights):
        from ep.gemm.portable import casts

        casts.cast_weights(weights, out, only_if)
    elif weights.numel() and (only_if is None or only_if):
        for expert, own in enumerate(weights):
            made = Fp8Weights.quantize(own, out.values.dtype)
            out.values[expert], out.scales[expert] = made.values, made.scales
