"""Operands of fewer than 16 bits, and what they stand for. L is the number of experts."""

from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

FP8_BLOCK = 128
INT4_GROUPS = (32, 64, 128)
MXFP4_GROUP = 32
E8M0_NAN = 0xFF
E4M3_FORMATS = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)
FNUZ_NAN = 0x80  # which is negative zero in the other format
LEAST_MAGNITUDE = 1e-30  # that a block's scale allows for
_ROW_ALIGNMENT = 16  # bytes
_INT4_ZERO = 8  # the nibble that stands for zero
_INT4_LARGEST = 7
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)  # by the lower three bits; the fourth is the sign
_E8M0_BIAS = 127


@dataclass(slots=True)
class Fp8Rows:
    """Rows as an FP8 dispatch delivers them, with a scale for each 128 inputs."""

    values: Tensor  # e4m3 [rows, inputs]
    scales: Tensor  # f32 [rows, ceil(inputs / 128)], with any strides

    @classmethod
    def quantize(cls, rows: Tensor, dtype: torch.dtype) -> Self:
        """`dtype` is the device's e4m3 type.

        Scales are powers of two, so casting the values again, by column, rounds nothing but the
        smallest. A block with NaN or infinity gets an infinite scale.
        """
        inputs = rows.shape[-1]
        blocks = F.pad(rows.float(), (0, -inputs % FP8_BLOCK)).unflatten(-1, (-1, FP8_BLOCK))
        largest = blocks.abs().amax(-1).nan_to_num(torch.inf, torch.inf).clamp_min(LEAST_MAGNITUDE)
        exact = _divide(largest, torch.finfo(dtype).max).view(torch.int32)
        scales = (exact + 0x7FFFFF & 0x7F800000).view(torch.float32)
        return cls((blocks / scales[..., None]).flatten(-2)[..., :inputs].to(dtype), scales)

    @staticmethod
    def packed_bytes(inputs: int) -> int:
        """Of a row's values and then its scales, as `PackedRow` of csrc/platform/fp8.h."""
        return _aligned(inputs) + _aligned(4 * -(-inputs // FP8_BLOCK))

    @classmethod
    def of_packed(cls, packed: Tensor, inputs: int, dtype: torch.dtype) -> Self:
        """Views of uint8 [rows, packed_bytes]."""
        first = _aligned(inputs) // 4
        scales = packed.view(torch.float32)[:, first : first + -(-inputs // FP8_BLOCK)]
        return cls(packed.view(dtype)[:, :inputs], scales)

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    def __getitem__(self, rows: slice) -> "Fp8Rows":
        return Fp8Rows(self.values[rows], self.scales[rows])

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        return (self.values.float() * _spread(self.scales, -1, self.shape[-1])).to(dtype)


@dataclass(slots=True)
class Fp8Columns:
    """Rows for a sum over them: in blocks of 128, each transposed, with a scale for each column.

    An expert's blocks are filled up with zeros, and it has at least one. They start at its first
    row's number // 128 plus its own, which needs no sum over the experts before it.
    """

    values: Tensor  # e4m3 [rows // 128 + L, columns, 128], contiguous
    scales: Tensor  # f32 [rows // 128 + L, columns], contiguous

    @staticmethod
    def blocks_of(expert: int, rows: slice) -> slice:
        first = rows.start // FP8_BLOCK + expert
        return slice(first, first + max(-(-(rows.stop - rows.start) // FP8_BLOCK), 1))

    @property
    def shape(self) -> torch.Size:
        return torch.Size((FP8_BLOCK * len(self.values), self.values.shape[1]))

    def rows_of(self, expert: int, rows: slice) -> Tensor:
        """In f32."""
        blocks = self.blocks_of(expert, rows)
        values = self.values[blocks].float() * self.scales[blocks, :, None]
        return values.mT.flatten(0, 1)[: rows.stop - rows.start]


@dataclass(slots=True)
class Fp8Weights:
    """A scale for each block of 128 by 128, as DeepSeek-V3's checkpoints have them."""

    values: Tensor  # e4m3 [L, outputs, inputs], contiguous
    scales: Tensor  # f32 [L, ceil(outputs / 128), ceil(inputs / 128)], contiguous

    @classmethod
    def quantize(cls, weights: Tensor, dtype: torch.dtype) -> Self:
        """`dtype` is the device's e4m3 type."""
        outputs, inputs = weights.shape[-2:]
        largest = torch.finfo(dtype).max
        scales = _usable(_divide(_largest_in_blocks(weights.abs()).float(), largest))
        spread = _spread(_spread(scales, -1, inputs), -2, outputs)
        return cls((weights.float() / spread).clamp(-largest, largest).to(dtype), scales)

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    def __getitem__(self, experts: int | slice) -> "Fp8Weights":
        return Fp8Weights(self.values[experts], self.scales[experts])

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        outputs, inputs = self.shape[-2:]
        spread = _spread(_spread(self.scales, -1, inputs), -2, outputs)
        return (self.values.float() * spread).to(dtype)

    def converted(self, dtype: torch.dtype) -> "Fp8Weights":
        """In either e4m3 format. The same bits mean half as much in fnuz, so the scales change."""
        if self.values.dtype is dtype:
            return self
        bits, scales = self.values.view(torch.uint8), self.scales.float()
        highest = bits & 0x7F == 0x7F  # 240 in fnuz, and otherwise NaN
        if dtype is torch.float8_e4m3fnuz:
            bits = bits.masked_fill(bits == FNUZ_NAN, 0).masked_fill_(highest, FNUZ_NAN)
            return Fp8Weights(bits.view(dtype), scales * 2)
        # A block with 240 cannot be doubled, and so its values below 1/64 lose their last bit.
        factors = torch.where(_largest_in_blocks(highest), 1.0, 2.0)
        spread = _spread(_spread(factors, -1, self.shape[-1]), -2, self.shape[-2])
        return Fp8Weights((self.values.float() * spread).to(dtype), scales / factors)


@dataclass(slots=True)
class Int4Weights:
    """A weight is `(nibble - 8) * scale`, rounded to the scales' dtype, which is the rows' too."""

    values: Tensor  # uint8 [L, outputs, inputs / 2], contiguous; the low nibble comes first
    scales: Tensor  # [L, outputs, inputs / group], contiguous

    @classmethod
    def quantize(cls, weights: Tensor, group: int, dtype: torch.dtype) -> Self:
        """To the nearest step. `group` must divide the inputs, and `dtype` is the scales'."""
        groups = weights.float().unflatten(-1, (weights.shape[-1] // group, group))
        scales = _usable((groups.abs().amax(-1) / _INT4_LARGEST).to(dtype))
        steps = (groups / scales[..., None]).round().clamp(-_INT4_ZERO, _INT4_LARGEST)
        nibbles = (steps + _INT4_ZERO).to(torch.uint8).flatten(-2)
        return cls(nibbles[..., 0::2] | nibbles[..., 1::2] << 4, scales)

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.values.shape[:-1], 2 * self.values.shape[-1]))

    @property
    def group(self) -> int:
        return 2 * self.values.shape[-1] // self.scales.shape[-1]

    def __getitem__(self, experts: int | slice) -> "Int4Weights":
        return Int4Weights(self.values[experts], self.scales[experts])

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        nibbles = torch.stack((self.values & 0xF, self.values >> 4), -1)
        steps = nibbles.view(*self.scales.shape, self.group).to(self.scales.dtype) - _INT4_ZERO
        return (steps * self.scales[..., None]).flatten(-2).to(dtype)


@dataclass(slots=True)
class Mxfp4Weights:
    """A weight is an e2m1 value times `2 ** (scale - 127)`, as in OCP's microscaling formats."""

    values: Tensor  # uint8 [L, outputs, inputs / 2], contiguous; the low nibble comes first
    scales: Tensor  # uint8 [L, outputs, inputs / 32], contiguous

    group = MXFP4_GROUP

    @classmethod
    def quantize(cls, weights: Tensor) -> Self:
        """With the least scale that clips nothing, to the nearest value, and ties to even."""
        groups = weights.float().unflatten(-1, (-1, MXFP4_GROUP))
        sizes = groups.abs()
        mantissas, exponents = torch.frexp(_usable(sizes.amax(-1)))  # 6 is 0.75 * 2 ** 3
        scales = (exponents - 3 + (mantissas > 0.75) + _E8M0_BIAS).clamp(1, E8M0_NAN - 1)
        sizes = sizes / powers_of_two(scales)[..., None]
        codes = torch.where(
            sizes < 2, (2 * sizes).round(), torch.where(sizes < 4, sizes + 2, sizes / 2 + 4).round()
        )
        nibbles = (codes.clamp(max=7) + 8 * groups.signbit()).to(torch.uint8).flatten(-2)
        return cls(nibbles[..., 0::2] | nibbles[..., 1::2] << 4, scales.to(torch.uint8))

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.values.shape[:-1], 2 * self.values.shape[-1]))

    def __getitem__(self, experts: int | slice) -> "Mxfp4Weights":
        return Mxfp4Weights(self.values[experts], self.scales[experts])

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        sizes = torch.tensor(_E2M1, device=self.values.device)
        nibbles = torch.stack((self.values & 0xF, self.values >> 4), -1)
        values = torch.cat((sizes, -sizes))[nibbles.view(*self.scales.shape, MXFP4_GROUP).int()]
        return (values * powers_of_two(self.scales)[..., None]).flatten(-2).to(dtype)


Quantized = Fp8Weights | Int4Weights | Mxfp4Weights


def powers_of_two(exponents: Tensor) -> Tensor:
    """f32, from the bits of e8m0 scales."""
    return exponents.to(torch.uint8).view(torch.float8_e8m0fnu).float()


def _aligned(size: int) -> int:
    return size + -size % _ROW_ALIGNMENT


def _divide(values: Tensor, by: float) -> Tensor:
    """On a GPU, torch would multiply by a plain number's inverse, which rounds otherwise."""
    return values / values.new_full((), by)


def _largest_in_blocks(sizes: Tensor) -> Tensor:
    outputs, inputs = sizes.shape[-2:]
    padded = F.pad(sizes, (0, -inputs % FP8_BLOCK, 0, -outputs % FP8_BLOCK))
    blocks = padded.unflatten(-1, (-1, FP8_BLOCK)).unflatten(-3, (-1, FP8_BLOCK))
    return torch.amax(blocks, (-1, -3))


def _spread(scales: Tensor, dimension: int, size: int) -> Tensor:
    return scales.repeat_interleave(FP8_BLOCK, dimension).narrow(dimension, 0, size)


def _usable(scales: Tensor) -> Tensor:
    """A block of zeros must not divide by zero."""
    return scales.clamp_min(torch.finfo(scales.dtype).tiny)
