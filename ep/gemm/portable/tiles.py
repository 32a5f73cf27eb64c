"""Good tiles for a GEMM, from shapes alone, with the likeliest first."""

from ep.gemm.engine import typical_rows
from ep.gemm.portable.hardware import Hardware
from ep.gemm.portable.resources import Form, Tile
from ep.gemm.problems import Gemm, WeightGradient

_MANY_ROWS = 256  # from here on, arithmetic takes longer than reading the weights

_LARGE = [Tile(128, 256, 64, 8, 4), Tile(128, 256, 64, 8, 3)]
_SQUARE = [Tile(128, 128, 64, 8, 3), Tile(128, 128, 64, 4, 3), Tile(64, 128, 64, 4, 4)]


def good_tiles(problem: Gemm, form: Form, hardware: Hardware) -> list[Tile]:
    """Some may be too large for this GPU's shared memory."""
    rows = typical_rows(problem)
    if problem.groups.host_counts is None and rows > 64:
        rows = max(rows // 4, 64)  # most of a static call's capacity stays empty
    if isinstance(problem, WeightGradient):
        tiles = _for_weights(rows, form)
    elif form.is_short_of_registers:
        tiles = _small(rows, form)
    elif form.weight_bits == 16:
        tiles = _for_16_bits(rows, form)
    elif not hardware.nvidia:
        height = min(_height(rows), 64)
        tiles = [Tile(height, 128, 64, 4, 2), Tile(height, 64, 128, 4, 2)]
    elif form.weight_bits == 8:
        tiles = _for_fp8(rows, form)
    else:
        experts, outputs, _ = problem.weights.shape
        tiles = _for_int4(rows, experts * outputs >= 2 * 256 * hardware.sms)
    if hardware.nvidia:
        return tiles
    # AMD's pipeline passes through registers. More stages gain nothing, and 8 warps leave a thread
    # too few for the backward form.
    return [tile._replace(stages=2) for tile in tiles if tile.warps == 4 or not form.backward]


def _height(rows: int) -> int:
    """Twice the mean, so that few experts need a second pass over their weights."""
    return min(max(2 * rows, 16), 128)


def _for_weights(rows: int, form: Form) -> list[Tile]:
    """With few rows the time goes into writing the result, so programs are small and overlap."""
    if form.weight_bits == 8:
        return [Tile(64, 128, 128, 4, 3), Tile(128, 128, 128, 8, 3), Tile(64, 64, 128, 4, 4)]
    if form.is_short_of_registers:
        return [Tile(64, 64, 16, 4, 3), Tile(64, 128, 16, 8, 3), Tile(32, 64, 16, 4, 3)]
    if rows < _MANY_ROWS:
        return [Tile(64, 128, 32, 4, 3), Tile(128, 128, 32, 8, 3), *_SQUARE]
    return _LARGE + _SQUARE


def _small(rows: int, form: Form) -> list[Tile]:
    if rows <= 16:
        return [Tile(16, 64, 32, 4, 3), Tile(32, 64, 32, 4, 3)]
    if form.weight_bits < 16:
        return [Tile(32, 64, 32, 4, 3), Tile(64, 64, 32, 8, 3)]
    return [Tile(64, 64, 16, 4, 3), Tile(64, 128, 16, 8, 3), Tile(32, 64, 32, 4, 3)]


def _for_16_bits(rows: int, form: Form) -> list[Tile]:
    """With few rows the time goes into reading weights, so narrow tiles spread that widely."""
    height = _height(rows)
    if height == 128:
        # The backward form holds the preactivation too, for which a large tile has no room.
        is_large = rows >= _MANY_ROWS and not form.backward
        return _LARGE + _SQUARE if is_large else [_SQUARE[0], _SQUARE[2], Tile(64, 64, 64, 4, 4)]
    narrow, wide = Tile(height, 64, 128, 4, 4), Tile(height, 128, 64, 4, 4)
    others = [Tile(height, 128, 128, 4, 4), Tile(height, 64, 64, 4, 4)]
    return [wide, narrow, *others] if height == 64 else [narrow, wide, *others]


def _for_fp8(rows: int, form: Form) -> list[Tile]:
    height = min(_height(rows), 64)
    narrow = Tile(height, 64, 128, 4, 4)
    if not form.dequantizes:
        return [Tile(height, 128, 128, 4, 4), Tile(height, 128, 128, 4, 3), narrow]
    wide = Tile(height, 128, 128, 8, 3 if height == 64 else 4)
    tiles = [wide, Tile(height, 128, 64, 8, 6), Tile(height, 128, 128, 4, 3)]
    if rows >= _MANY_ROWS // 2:
        return [Tile(128, 128, 128, 8, 4), *tiles, narrow]
    return [narrow, *tiles] if height == 16 else [*tiles, narrow._replace(stages=3)]


def _for_int4(rows: int, fills_device: bool) -> list[Tile]:
    """A narrow tile reads more bytes of rows than of weights, so it is for small layers only."""
    height = min(_height(rows), 64)
    wide = Tile(height, 256, 64, 8, 5)
    tiles = [Tile(height, 128, 128, 8, 4), Tile(height, 128, 128, 4, 4)]
    tiles = [wide, *tiles] if fills_device and height > 16 else [*tiles, wide]
    if rows >= _MANY_ROWS // 2:
        return [Tile(128, 256, 64, 8, 4), *tiles]
    return [*tiles, Tile(height, 256, 128, 8, 4)]
