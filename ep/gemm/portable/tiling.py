"""Which part of a result a program makes. Device code."""

import triton
import triton.language as tl


@triton.jit
def place(tile: tl.tensor, row_tiles: tl.tensor, column_tiles: tl.tensor) -> tl.tensor:
    """Walks down bands of 8 row tiles, so that tiles in flight share their operands in L2."""
    band_tiles = 8 * column_tiles
    top = tile // band_tiles * 8
    height = tl.minimum(row_tiles - top, 8)
    within = tile % band_tiles
    return top + within % height, within // height


@triton.jit
def span(tile: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return tile * SIZE + tl.arange(0, SIZE)


@triton.jit
def load(pointers: tl.tensor, real: tl.tensor, PADDED: tl.constexpr) -> tl.tensor:
    return tl.load(pointers, mask=real, other=0.0) if PADDED else tl.load(pointers)


@triton.jit
def outputs_of(
    tile: tl.tensor, width: tl.tensor, WIDTH: tl.constexpr, HALVES: tl.constexpr
) -> tl.tensor:
    """A tile's columns of the GEMM, and which exist. `width` counts those of one half.

    With `HALVES`, it takes some columns of the first half and their partners in the second.
    """
    if HALVES:
        places = tl.arange(0, WIDTH)
        within = tile * (WIDTH // 2) + places % (WIDTH // 2)
        columns = within + places // (WIDTH // 2) * width
    else:
        within = span(tile, WIDTH)
        columns = within
    return columns, within < width


@triton.jit
def share(part: tl.tensor, terms: tl.tensor, DEPTH: tl.constexpr, PARTS: tl.constexpr) -> tl.tensor:
    """The first step of one part of a sum, and the step after its last."""
    steps = tl.cdiv(terms, DEPTH)
    if PARTS == 1:
        first, end = 0, steps
    else:
        first, end = part * steps // PARTS, (part + 1) * steps // PARTS
    return first, end
