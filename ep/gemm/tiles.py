"""The grouped engine's tile sizes, from shapes alone: the host never sees the real row counts."""

from typing import NamedTuple

import torch


class Hardware(NamedTuple):
    multiprocessors: int
    shared_bytes: int  # that one program may use


class Tile(NamedTuple):
    """A program makes `height` by `width` results, summing `depth` terms at a time."""

    height: int
    width: int
    depth: int
    warps: int
    stages: int  # of loads in flight

    def shared_bytes(self, dtype: torch.dtype) -> int:
        return self.stages * (self.height + self.width) * self.depth * dtype.itemsize


# Rows per expert, surplus included. Often only an eighth of them are real.
_FEW_ROWS = 32
_MANY_ROWS = 512

_LARGE = Tile(128, 256, 64, warps=8, stages=3)
_SQUARE = Tile(128, 128, 64, warps=8, stages=3)
_PLAIN = Tile(64, 64, 16, warps=4, stages=3)


def for_rows(rows: int, weights: torch.Tensor, hardware: Hardware) -> Tile:
    """With few rows the time goes into reading weights, so narrow tiles spread that widely."""
    each = rows // weights.shape[0]
    if _is_short_of_registers(weights):
        tile = Tile(16, 64, 32, warps=4, stages=3) if each <= _FEW_ROWS else _PLAIN
    elif each <= _FEW_ROWS:
        tile = Tile(16, 64, 128, warps=4, stages=4)
    elif each <= _MANY_ROWS:
        tile = Tile(64, 128, 64, warps=4, stages=4)
    else:
        tile = _LARGE
    return _fit(tile, weights.dtype, hardware)


def for_weights(rows: int, weights: torch.Tensor, hardware: Hardware) -> Tile:
    """With few rows the time goes into writing the result, so programs are small and overlap."""
    if _is_short_of_registers(weights):
        tile = _PLAIN
    elif rows // weights.shape[0] <= _MANY_ROWS:
        tile = Tile(64, 128, 32, warps=4, stages=3)
    else:
        tile = _LARGE
    return _fit(tile, weights.dtype, hardware)


def resident_programs(tile: Tile, dtype: torch.dtype, hardware: Hardware) -> int:
    """About as many as the device runs at once."""
    each = hardware.shared_bytes // tile.shared_bytes(dtype)
    return hardware.multiprocessors * min(max(each, 1), 4)


def _is_short_of_registers(weights: torch.Tensor) -> bool:
    """True f32 has no tensor cores, and Triton loads rows of other sizes element by element."""
    _, outputs, inputs = weights.shape
    return weights.dtype is torch.float32 or outputs % 16 != 0 or inputs % 16 != 0


def _fit(tile: Tile, dtype: torch.dtype, hardware: Hardware) -> Tile:
    if tile == _LARGE and tile.shared_bytes(dtype) > hardware.shared_bytes:
        tile = _SQUARE
    if tile.shared_bytes(dtype) > hardware.shared_bytes:
        tile = tile._replace(stages=2)  # every tile then fits in AMD's 64 KiB
    return tile
