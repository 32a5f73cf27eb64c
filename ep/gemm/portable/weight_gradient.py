"""The kernel for weight gradients. Like that for rows, it is deterministic and masks other rows."""

import triton
import triton.language as tl

from ep.gemm.portable.tiling import load, place, share, span


@triton.jit(do_not_specialize=["offsets", "experts"])
def weight_gradient(
    grad: tl.tensor,  # [rows, height], or as `Fp8Columns` has it
    grad_scales: tl.tensor,  # or None, as are x_scales
    x: tl.tensor,  # [rows, width]
    x_scales: tl.tensor,
    out: tl.tensor,  # [experts * PARTS, height, width]
    offsets: tl.tensor,
    experts: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    grad_stride: tl.tensor,
    x_stride: tl.tensor,
    matrix_stride: tl.tensor,
    out_stride: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    PADDED: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    row_tiles = tl.cdiv(height, HEIGHT)
    column_tiles = tl.cdiv(width, WIDTH)
    tiles = row_tiles * column_tiles
    for job in range(tl.program_id(0), experts * PARTS * tiles, tl.num_programs(0)):
        matrix = job // tiles
        row_tile, column_tile = place(job % tiles, row_tiles, column_tiles)
        rows = span(row_tile, HEIGHT)[:, None]
        columns = span(column_tile, WIDTH)[None, :]
        real_rows = rows < height if PADDED else True
        real_columns = columns < width if PADDED else True

        start = tl.load(offsets + matrix // PARTS)
        count = tl.load(offsets + matrix // PARTS + 1) - start
        first, last = share(matrix % PARTS, count, DEPTH, PARTS)
        terms = tl.arange(0, DEPTH)
        total = tl.zeros((HEIGHT, WIDTH), tl.float32)
        if grad_scales is None:
            sources = (start + first * DEPTH + terms).to(tl.int64)
            left = grad + sources[None, :] * grad_stride + rows
            right = x + sources[:, None] * x_stride + columns
            for step in range(first, last):
                real_terms = terms < count - step * DEPTH
                total = tl.dot(
                    tl.load(left, mask=real_terms[None, :] & real_rows, other=0.0),
                    tl.load(right, mask=real_terms[:, None] & real_columns, other=0.0),
                    total,
                    input_precision="ieee",
                )
                left += tl.cast(grad_stride, tl.int64) * DEPTH
                right += tl.cast(x_stride, tl.int64) * DEPTH
        else:
            for step in range(first, last):
                block = (start // 128 + matrix // PARTS + step * DEPTH // 128).to(tl.int64)
                own = tl.multiple_of(step * DEPTH % 128, DEPTH) + terms
                left, right = block * height + rows, block * width + columns
                partial = tl.dot(
                    load(grad + left * 128 + own[None, :], real_rows, PADDED),
                    load(x + right * 128 + own[:, None], real_columns, PADDED),
                    input_precision="ieee",
                )
                partial *= load(grad_scales + left, real_rows, PADDED)
                total += partial * load(x_scales + right, real_columns, PADDED)

        places = tl.cast(matrix, tl.int64) * matrix_stride + rows.to(tl.int64) * out_stride
        real = real_rows & real_columns if PADDED else None
        tl.store(out + places + columns, total.to(out.dtype.element_ty), real)
