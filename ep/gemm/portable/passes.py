"""Kernels that pass over the real rows once, and multiply nothing."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ep.gemm.portable.epilogue import differentiate, finish
from ep.gemm.portable.hardware import hardware_of
from ep.gemm.portable.tiling import outputs_of, span
from ep.gemm.problems import DOT_COLUMNS, GroupedGemm

_SUM_TILE = 64
_HEIGHT, _WIDTH = 8, 256
_PROGRAMS_EACH = 16  # for an SM


class Epilogue(NamedTuple):
    """The arguments that describe an activation, in the kernels' order."""

    alpha: float = 0.0
    limit: float = 0.0
    kind: str | None = None
    interleaved: bool = False
    backward: bool = False
    halves: bool = False  # see `outputs_of`


def epilogue_of(problem: GroupedGemm) -> Epilogue:
    activation, backward = problem.activation, problem.backward
    if activation is None:
        return Epilogue()
    interleaved = activation.interleaved
    halves = activation.gated and not interleaved and not backward
    return Epilogue(*activation.constants, activation.kind, interleaved, backward, halves)


def grid_of(tiles: int, device: torch.device) -> tuple[int]:
    """The programs take the tiles in turns, so those of surplus rows cost nothing."""
    hardware = hardware_of(device)
    assert hardware is not None
    return (min(tiles, hardware.sms * _PROGRAMS_EACH),)


def finish_rows(sums: Tensor, parts: int, problem: GroupedGemm) -> None:
    """Adds up `sums` [rows, parts * outputs], and makes the GEMM's results from that."""
    kept = None if sums is problem.preactivation else problem.preactivation
    out, offsets, epilogue = problem.out, problem.groups.offsets, epilogue_of(problem)
    outputs = sums.shape[1] // parts
    most_tiles = -(-out.shape[0] // _HEIGHT) * -(-outputs // _WIDTH)
    with torch.cuda.device_of(out):
        _finish_rows[grid_of(most_tiles, out.device)](
            sums,
            out,
            kept,
            offsets,
            offsets.shape[0] - 1,
            outputs // 2 if epilogue.halves else outputs,
            sums.stride(0),
            out.stride(0),
            0 if kept is None else kept.stride(0),
            *epilogue,
            _HEIGHT,
            _WIDTH,
            parts,
        )


def weigh_gradient(sums: Tensor, problem: GroupedGemm) -> None:
    kept, out, offsets = problem.preactivation, problem.out, problem.groups.offsets
    assert kept is not None and problem.weighting is not None
    _, activated, dots = problem.weighting
    most_tiles = -(-out.shape[0] // _HEIGHT) * -(-sums.shape[1] // DOT_COLUMNS)
    with torch.cuda.device_of(out):
        _weigh_gradient[grid_of(most_tiles, out.device)](
            sums,
            out,
            kept,
            *problem.weighting,
            offsets,
            offsets.shape[0] - 1,
            sums.shape[1],
            *(0 if each is None else each.stride(0) for each in (sums, out, kept, activated, dots)),
            *epilogue_of(problem)[:4],
            _HEIGHT,
            DOT_COLUMNS,
        )


def sum_rows(grad: Tensor, offsets: Tensor, out: Tensor) -> None:
    experts, width = out.shape
    with torch.cuda.device_of(out):
        _sum_rows[(experts * -(-width // _SUM_TILE),)](
            grad, out, offsets, width, grad.stride(0), out.stride(0), _SUM_TILE
        )


@triton.jit(do_not_specialize=["offsets", "experts"])
def _finish_rows(
    sums: tl.tensor,
    out: tl.tensor,
    kept: tl.tensor,
    offsets: tl.tensor,
    experts: tl.tensor,
    width: tl.tensor,
    sums_stride: tl.tensor,
    out_stride: tl.tensor,
    kept_stride: tl.tensor,
    alpha: tl.tensor,
    limit: tl.tensor,
    KIND: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BACKWARD: tl.constexpr,
    HALVES: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    start, end = tl.load(offsets), tl.load(offsets + experts)
    outputs = 2 * width if HALVES else width
    column_tiles = tl.cdiv(outputs, WIDTH)
    tiles = tl.cdiv(end - start, HEIGHT) * column_tiles
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        rows = start + span(tile // column_tiles, HEIGHT)[:, None]
        real_rows, rows = rows < end, rows.to(tl.int64)
        column_tile = tile % column_tiles
        columns, real_columns = outputs_of(column_tile, width, WIDTH, HALVES)
        real = real_rows & real_columns[None, :]
        values = sums + rows * sums_stride + columns[None, :]
        total = tl.load(values, mask=real)
        for part in range(1, PARTS):
            total += tl.load(values + part * outputs, mask=real)
        finish(
            total,
            column_tile,
            width,
            real_rows,
            out + rows * out_stride,
            None if kept is None else kept + rows * kept_stride,
            alpha,
            limit,
            KIND,
            INTERLEAVED,
            BACKWARD,
        )


@triton.jit(do_not_specialize=["offsets", "experts", "weights", "dots", "dots_stride"])
def _weigh_gradient(
    sums: tl.tensor,
    out: tl.tensor,
    kept: tl.tensor,
    weights: tl.tensor,  # or None, as are activated and dots
    activated: tl.tensor,
    dots: tl.tensor,
    offsets: tl.tensor,
    experts: tl.tensor,
    width: tl.tensor,
    sums_stride: tl.tensor,
    out_stride: tl.tensor,
    kept_stride: tl.tensor,
    activated_stride: tl.tensor,
    dots_stride: tl.tensor,
    alpha: tl.tensor,
    limit: tl.tensor,
    KIND: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    start, end = tl.load(offsets), tl.load(offsets + experts)
    parts = tl.cdiv(width, WIDTH)
    for tile in range(tl.program_id(0), tl.cdiv(end - start, HEIGHT) * parts, tl.num_programs(0)):
        rows = (start + span(tile // parts, HEIGHT)[:, None]).to(tl.int64)
        columns = span(tile % parts, WIDTH)[None, :]
        real = (rows < end) & (columns < width)
        grad = tl.load(sums + rows * sums_stride + columns, real, 0.0).to(tl.float32)
        factors = 1.0 if weights is None else tl.load(weights + rows, rows < end)
        own_out, own_kept = out + rows * out_stride, kept + rows * kept_stride
        values = differentiate(
            grad * factors, columns, width, real, own_out, own_kept, alpha, limit, KIND, INTERLEAVED
        )
        if activated is not None:
            weighted = (values * factors).to(activated.dtype.element_ty)
            tl.store(activated + rows * activated_stride + columns, weighted, real)
        if dots is not None:
            own_dots = dots + tl.cast(tile % parts, tl.int64) * dots_stride + rows
            tl.store(own_dots, tl.sum(grad * values, 1)[:, None], rows < end)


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
    columns = span(tl.program_id(0) % tiles, TILE)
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
