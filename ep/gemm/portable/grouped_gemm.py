"""The kernel for grouped GEMMs.

One program makes each sum, or each part of one, in a fixed order, so results are deterministic.
Every load is masked to the expert's own rows, so NaN in other rows cannot spread.
"""

import triton
import triton.language as tl

from ep.gemm.portable.dequantize import dequantize_fp8, dequantize_nibbles
from ep.gemm.portable.epilogue import finish
from ep.gemm.portable.tiling import load, outputs_of, place, share


@triton.jit(do_not_specialize=["offsets", "experts", "x_scale_stride", "x_scale_step"])
def grouped_gemm(
    x: tl.tensor,
    x_scales: tl.tensor,  # or None, as are scales, bias and kept
    weights: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,  # with several parts, f32 [rows, PARTS * outputs]
    kept: tl.tensor,
    offsets: tl.tensor,
    experts: tl.tensor,
    width: tl.tensor,  # the outputs, or half of them with HALVES
    depth: tl.tensor,
    x_stride: tl.tensor,
    x_scale_stride: tl.tensor,
    x_scale_step: tl.tensor,
    expert_stride: tl.tensor,
    weights_stride: tl.tensor,
    out_stride: tl.tensor,
    kept_stride: tl.tensor,
    alpha: tl.tensor,
    limit: tl.tensor,
    KIND: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BACKWARD: tl.constexpr,
    HALVES: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    GROUP: tl.constexpr,  # of 4-bit weights, or 0
    SCALES: tl.constexpr,  # theirs that a step loads for each output
    SCALE_PAIRS: tl.constexpr,  # load them two at a time: less than 4 bytes is not pipelined
    EXPERTS: tl.constexpr,  # a power of two, at least `experts`
    NVIDIA: tl.constexpr,
    SWAPPED: tl.constexpr,  # the weights are the left operand, so few rows can use wgmma
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    PADDED: tl.constexpr,
    PARTS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """The programs share the tiles that hold real rows, so surplus rows cost nothing."""
    ids = tl.arange(0, EXPERTS)
    starts = tl.load(offsets + ids, mask=ids < experts, other=0)
    ends = tl.load(offsets + ids + 1, mask=ids < experts, other=0)
    outputs = 2 * width if HALVES else width
    column_tiles = tl.cdiv(outputs, WIDTH)
    tiles = tl.cdiv(ends - starts, HEIGHT) * column_tiles
    tile_ends = tl.cumsum(tiles, 0)

    jobs = tl.sum(tiles, 0) * PARTS
    for job in tl.range(tl.program_id(0), jobs, tl.num_programs(0), disable_licm=True):
        tile, part = job // PARTS, job % PARTS
        earlier = tile_ends <= tile
        expert = tl.sum(earlier.to(tl.int32), 0).to(tl.int64)
        start, end = tl.load(offsets + expert), tl.load(offsets + expert + 1)
        own_tile = tile - tl.sum(tl.where(earlier, tiles, 0), 0)
        row_tile, column_tile = place(own_tile, tl.cdiv(end - start, HEIGHT), column_tiles)
        rows = start + row_tile * HEIGHT + tl.arange(0, HEIGHT)
        real_rows, rows = rows < end, rows.to(tl.int64)
        columns, real_columns = outputs_of(column_tile, width, WIDTH, HALVES)
        first, last = share(part, depth, DEPTH, PARTS)
        if PARTS == 1:
            tl.assume(last > 0)  # or ptxas may wait after each wgmma

        terms = tl.arange(0, DEPTH)[None, :]
        left = x + rows[:, None] * x_stride + terms
        right = weights + expert * expert_stride
        own = columns[:, None].to(tl.int64)
        if GROUP:
            words = tl.arange(0, DEPTH // 8)[None, :]
            right = (right + own * weights_stride).to(tl.pointer_type(tl.int32)) + words
            advance = DEPTH // 8
            scaled = tl.arange(0, SCALES)[None, :] * (DEPTH // SCALES)
            own_scales = scales + (expert * outputs + own) * (depth // GROUP)
        elif TRANSPOSED:
            right += own + terms.to(tl.int64) * weights_stride
            advance = tl.cast(weights_stride, tl.int64) * DEPTH
        else:
            right += own * weights_stride + terms
            advance = DEPTH
            if scales is not None:
                block_rows = expert * tl.cdiv(outputs, 128) + columns // 128
                own_scales = scales + block_rows * tl.cdiv(depth, 128)

        if SWAPPED:
            total = tl.zeros((WIDTH, HEIGHT), tl.float32)
        else:
            total = tl.zeros((HEIGHT, WIDTH), tl.float32)
        for step in tl.range(first, last, num_stages=STAGES):
            rest = depth - step * DEPTH
            real = real_rows[:, None] & (terms < rest) if PADDED else real_rows[:, None]
            a = tl.load(left + step * DEPTH, mask=real, other=0.0)
            real = real_columns[:, None] & (words < rest // 8 if GROUP else terms < rest)
            b = load(right + step * advance, real, PADDED)
            if GROUP:
                group = (step * DEPTH + scaled) // GROUP
                real_groups = real_columns[:, None] & (group < depth // GROUP)
                if SCALE_PAIRS:
                    pairs = own_scales.to(tl.pointer_type(tl.int32)) + group // 2
                    bits = load(pairs, real_groups, PADDED) >> group % 2 * 16
                    group_scales = bits.to(tl.int16).to(a.dtype, bitcast=True)
                else:
                    group_scales = load(own_scales + group, real_groups, PADDED)
                b = dequantize_nibbles(b, group_scales, a.dtype, NVIDIA)
                total = _dot(a, b, total, SWAPPED)
            elif scales is None:
                total = _dot(a, b, total, SWAPPED)
            else:
                block = step * DEPTH // 128
                if x_scales is None:
                    partial = _dot(a, dequantize_fp8(b, a.dtype), None, SWAPPED)
                else:
                    places = rows * x_scale_stride + tl.cast(block, tl.int64) * x_scale_step
                    row_scales = tl.load(x_scales + places, mask=real_rows, other=0.0)
                    partial = _dot(a, b, None, SWAPPED) * _along(row_scales, SWAPPED)
                column_scales = load(own_scales + block, real_columns, PADDED)
                total += partial * _along(column_scales, not SWAPPED)

        if bias is not None:
            own_bias = tl.load(bias + expert * outputs + columns, real_columns & (part == 0), 0.0)
            total += _along(own_bias.to(tl.float32), not SWAPPED)
        finish(
            tl.trans(total) if SWAPPED else total,
            column_tile,
            width,
            real_rows[:, None],
            out + rows[:, None] * out_stride + part * outputs,
            None if kept is None else kept + rows[:, None] * kept_stride,
            alpha,
            limit,
            KIND,
            INTERLEAVED,
            BACKWARD,
        )


@triton.jit
def _along(values: tl.tensor, LAST_AXIS: tl.constexpr) -> tl.tensor:
    return values[None, :] if LAST_AXIS else values[:, None]


@triton.jit
def _dot(x: tl.tensor, weights: tl.tensor, total: tl.tensor, SWAPPED: tl.constexpr) -> tl.tensor:
    if SWAPPED:
        total = tl.dot(weights, tl.trans(x), total, input_precision="ieee")
    else:
        total = tl.dot(x, tl.trans(weights), total, input_precision="ieee")
    return total
