"""Kernels that pass over the real rows once, and multiply nothing."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_SUM_TILE = 64


def sum_rows(grad: Tensor, offsets: Tensor, out: Tensor) -> None:
    experts, width = out.shape
    with torch.cuda.device_of(out):
        _sum_rows[(experts * -(-width // _SUM_TILE),)](
            grad, out, offsets, width, grad.stride(0), out.stride(0), _SUM_TILE
        )


@triton.jit(do_not_specialize=["offsets"])
def _sum_rows(
    grad: tl.tensor,
    out: tl.tensor,
    offsets: tl.tensor,
    width: tl.tensor,
    grad_stride: tl.tensor,
    out_stride: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """One program for each tile of `out`."""
    tiles = tl.cdiv(width, TILE)
    expert = (tl.program_id(0) // tiles).to(tl.int64)
    columns = tl.program_id(0) % tiles * TILE + tl.arange(0, TILE)
    real_columns = columns < width

    start = tl.load(offsets + expert)
    count = tl.load(offsets + expert + 1) - start
    steps = tl.arange(0, TILE)[:, None]
    values = grad + (start.to(tl.int64) + steps) * grad_stride + columns[None, :]

    totals = tl.zeros((TILE, TILE), tl.float32)
    for done in range(0, count, TILE):
        real = (steps < count - done) & real_columns[None, :]
        totals += tl.load(values, mask=real, other=0.0).to(tl.float32)
        values += tl.cast(grad_stride, tl.int64) * TILE

    result = tl.sum(totals, 0).to(out.dtype.element_ty)
    tl.store(out + expert * out_stride + columns, result, mask=real_columns)
