"""What a tile takes of an SM, and so how many programs share one."""

import functools
from typing import NamedTuple, Self

import torch

from ep.gemm.engine import Traits
from ep.gemm.portable.hardware import Hardware
from ep.gemm.problems import Gemm, GroupedGemm
from ep.gemm.quantized import INT4_GROUPS, Mxfp4Weights

_REGISTERS = 2048  # of an SM, for each lane of a warp; the same for both vendors
_RESERVED_BYTES = 1024  # of NVIDIA's shared memory, for each program


class Tile(NamedTuple):
    """A program makes `height` by `width` sums, `depth` terms at a time."""

    height: int
    width: int
    depth: int
    warps: int
    stages: int  # of loads in flight

    @classmethod
    def of(cls, traits: Traits) -> Self:
        assert traits.tile and traits.warps and traits.stages
        return cls(*traits.tile, traits.warps, traits.stages)


class Form(NamedTuple):
    """What matters of a GEMM here."""

    row_bits: int
    weight_bits: int
    aligned: bool  # or Triton loads element by element
    backward: bool = False
    mxfp4: bool = False  # which Triton dequantises into shared memory

    @classmethod
    def of(cls, problem: Gemm) -> Self:
        (rows, weights, *_), (_, outputs, inputs) = problem.matrices, problem.shape
        sizes = outputs | inputs | rows.stride(-2) | weights.stride(-2)
        weight_bits = 4 if weights.dtype is torch.uint8 else 8 * weights.itemsize
        backward = isinstance(problem, GroupedGemm) and problem.backward
        mxfp4 = isinstance(problem, GroupedGemm) and isinstance(problem.weights, Mxfp4Weights)
        return cls(8 * rows.itemsize, weight_bits, sizes % 16 == 0, backward, mxfp4)

    @property
    def dequantizes(self) -> bool:
        return self.weight_bits < self.row_bits

    @property
    def is_short_of_registers(self) -> bool:
        """True f32 has no tensor cores, and single elements each need an address."""
        return self.row_bits == 32 or not self.aligned


def threads_of(tile: Tile, hardware: Hardware) -> int:
    return tile.warps * (32 if hardware.nvidia else 64)


def is_swapped(tile: Tile, form: Form, hardware: Hardware) -> bool:
    """wgmma's left operand has 64 rows or more, and only that one may come from registers."""
    return hardware.nvidia and form.row_bits < 32 and (form.dequantizes or tile.height < 64)


def shared_bytes(tile: Tile, form: Form, hardware: Hardware) -> int:
    stage = (tile.height * form.row_bits + tile.width * form.weight_bits) * tile.depth // 8
    if form.weight_bits == 8:  # the scales
        stage += 4 * (tile.height + tile.width)
    elif form.weight_bits == 4:
        stage += 4 * tile.width * tile.depth // min(INT4_GROUPS)
    total = stage * (tile.stages if hardware.nvidia else max(tile.stages - 1, 1))
    if form.mxfp4 or (form.dequantizes and not is_swapped(tile, form, hardware)):
        total += tile.width * tile.depth * form.row_bits // 8
    return total


@functools.cache
def occupancy(tile: Tile, form: Form, hardware: Hardware) -> int:
    """The programs that an SM runs at once."""
    reserved = _RESERVED_BYTES if hardware.nvidia else 0
    fitting = (hardware.shared_bytes + reserved) // (shared_bytes(tile, form, hardware) + reserved)
    registers = 128 if _is_light(tile, form, hardware) else 256
    return max(min(fitting, _REGISTERS // (registers * tile.warps), 4), 1)


def register_limit(tile: Tile, form: Form, hardware: Hardware) -> int | None:
    """Unless it is told, ptxas takes so many that fewer programs fit."""
    limit = _REGISTERS // (occupancy(tile, form, hardware) * tile.warps) // 8 * 8
    return limit if hardware.nvidia and limit < 256 else None


def _is_light(tile: Tile, form: Form, hardware: Hardware) -> bool:
    """Whether a thread gets by with 128 registers. With fewer warps, it holds more addresses."""
    sums = tile.height * tile.width * (2 if form.weight_bits == 8 else 1)
    dequantized = tile.width * tile.depth // 2 if form.dequantizes else 0
    held = (sums + dequantized) // threads_of(tile, hardware)
    is_plain = hardware.nvidia and not form.is_short_of_registers and not form.backward
    return is_plain and held <= 12 * tile.warps
