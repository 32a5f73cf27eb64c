"""The grouped engine's Triton kernels.

One program makes each output element and sums in a fixed order, so results are deterministic.
Every load is masked to the expert's own rows, so NaN in other rows cannot spread.
"""

import triton
import triton.language as tl


@triton.jit
def _place(tile: tl.tensor, row_tiles: tl.tensor, column_tiles: tl.tensor) -> tl.tensor:
    """Walks down bands of 8 row tiles, so that tiles in flight share their operands in L2."""
    band_tiles = 8 * column_tiles
    top = tile // band_tiles * 8
    height = tl.minimum(row_tiles - top, 8)
    within = tile % band_tiles
    return top + within % height, within // height


@triton.jit
def _span(tile: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """In 64 bits, as is every address made from it."""
    return tile.to(tl.int64) * SIZE + tl.arange(0, SIZE)


@triton.jit(do_not_specialize=["offsets", "experts"])
def multiply_rows(
    a: tl.tensor,  # [rows, depth]
    weights: tl.tensor,  # [experts, width, depth] if TRANSPOSED, else [experts, depth, width]
    bias: tl.tensor,  # [experts, width], or None
    out: tl.tensor,  # [rows, width]
    offsets: tl.tensor,
    experts: tl.tensor,
    width: tl.tensor,
    depth: tl.tensor,
    TRANSPOSED: tl.constexpr,
    EXPERTS: tl.constexpr,  # a power of two, at least `experts`
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """A fixed number of programs share the tiles that hold real rows: surplus rows cost nothing."""
    ids = tl.arange(0, EXPERTS)
    starts = tl.load(offsets + ids, mask=ids < experts, other=0)
    ends = tl.load(offsets + ids + 1, mask=ids < experts, other=0)
    column_tiles = tl.cdiv(width, WIDTH)
    tiles = tl.cdiv(ends - starts, HEIGHT) * column_tiles
    tile_ends = tl.cumsum(tiles, 0)

    for tile in range(tl.program_id(0), tl.sum(tiles, 0), tl.num_programs(0)):
        earlier = tile_ends <= tile
        expert = tl.sum(earlier.to(tl.int32), 0).to(tl.int64)
        start = tl.load(offsets + expert)
        count = tl.load(offsets + expert + 1) - start
        own_tile = tile - tl.sum(tl.where(earlier, tiles, 0), 0)
        row_tile, column_tile = _place(own_tile, tl.cdiv(count, HEIGHT), column_tiles)
        own_rows = _span(row_tile, HEIGHT)[:, None]
        rows = start + own_rows
        columns = _span(column_tile, WIDTH)[None, :]
        real_rows = own_rows < count
        real_columns = columns < width

        steps = tl.arange(0, DEPTH)
        left = a + rows * depth + steps[None, :]
        right = weights + expert * width * depth
        if TRANSPOSED:
            right += columns * depth + steps[:, None]
            advance = DEPTH
        else:
            right += steps[:, None].to(tl.int64) * width + columns
            advance = tl.cast(width, tl.int64) * DEPTH

        total = tl.zeros((HEIGHT, WIDTH), tl.float32)
        for done in range(0, depth, DEPTH):
            real_steps = steps < depth - done
            total = tl.dot(
                tl.load(left, mask=real_rows & real_steps[None, :], other=0.0),
                tl.load(right, mask=real_steps[:, None] & real_columns, other=0.0),
                total,
                input_precision="ieee",
            )
            left += DEPTH
            right += advance

        if bias is not None:
            own_bias = tl.load(bias + expert * width + columns, mask=real_columns, other=0.0)
            total += own_bias.to(tl.float32)
        result = total.to(out.dtype.element_ty)
        tl.store(out + rows * width + columns, result, mask=real_rows & real_columns)


@triton.jit(do_not_specialize=["offsets"])
def sum_outer_products(
    a: tl.tensor,  # [rows, height]
    b: tl.tensor,  # [rows, width]
    out: tl.tensor,  # [experts, height, width]
    offsets: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """One program for each tile of `out`."""
    row_tiles = tl.cdiv(height, HEIGHT)
    column_tiles = tl.cdiv(width, WIDTH)
    tiles = row_tiles * column_tiles
    expert = (tl.program_id(0) // tiles).to(tl.int64)
    row_tile, column_tile = _place(tl.program_id(0) % tiles, row_tiles, column_tiles)
    rows = _span(row_tile, HEIGHT)[:, None]
    columns = _span(column_tile, WIDTH)[None, :]
    real_rows = rows < height
    real_columns = columns < width

    start = tl.load(offsets + expert)
    count = tl.load(offsets + expert + 1) - start
    steps = tl.arange(0, DEPTH)
    sources = start.to(tl.int64) + steps
    left = a + sources[None, :] * height + rows
    right = b + sources[:, None] * width + columns

    total = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for done in range(0, count, DEPTH):
        real_steps = steps < count - done
        total = tl.dot(
            tl.load(left, mask=real_rows & real_steps[None, :], other=0.0),
            tl.load(right, mask=real_steps[:, None] & real_columns, other=0.0),
            total,
            input_precision="ieee",
        )
        left += tl.cast(height, tl.int64) * DEPTH
        right += tl.cast(width, tl.int64) * DEPTH

    result = total.to(out.dtype.element_ty)
    tl.store(out + (expert * height + rows) * width + columns, result, real_rows & real_columns)


@triton.jit(do_not_specialize=["offsets"])
def sum_rows(
    a: tl.tensor,  # [rows, width]
    out: tl.tensor,  # [experts, width]
    offsets: tl.tensor,
    width: tl.tensor,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """One program for each tile of `out`."""
    tiles = tl.cdiv(width, WIDTH)
    expert = (tl.program_id(0) // tiles).to(tl.int64)
    columns = _span(tl.program_id(0) % tiles, WIDTH)
    real_columns = columns < width

    start = tl.load(offsets + expert)
    count = tl.load(offsets + expert + 1) - start
    steps = tl.arange(0, DEPTH)[:, None]
    values = a + (start.to(tl.int64) + steps) * width + columns[None, :]

    totals = tl.zeros((DEPTH, WIDTH), tl.float32)
    for done in range(0, count, DEPTH):
        real = (steps < count - done) & real_columns[None, :]
        totals += tl.load(values, mask=real, other=0.0).to(tl.float32)
        values += tl.cast(width, tl.int64) * DEPTH

    result = tl.sum(totals, 0).to(out.dtype.element_ty)
    tl.store(out + expert * width + columns, result, mask=real_columns)
