"""How a projection's weights are stored. L is the number of experts on this rank."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ep._base.errors import InputError, require_int
from ep.exchange import fp8
from ep.exchange.exchange import Exchange
from ep.gemm.quantized import (
    E4M3_FORMATS,
    FP8_BLOCK,
    INT4_GROUPS,
    MXFP4_GROUP,
    Fp8Weights,
    Int4Weights,
    Mxfp4Weights,
)
from ep.nn.arguments import is_plain, require_choice

FORMATS = ("fp8", "int4", "mxfp4")
DEFAULT_GROUP = 128


class Part(NamedTuple):
    """One of the parameters that hold a projection."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype | None = None  # None is any float type, which each call casts


@dataclass(frozen=True)
class Quantization:
    format: str
    group: int
    values_dtype: torch.dtype
    scales_dtype: torch.dtype

    def parts(self, projection: Part) -> tuple[Part, Part]:
        """Values and scales. Under the plain weights' name, some loaders would cast them."""
        name, (experts, outputs, inputs), _ = projection
        if self.format == "fp8":
            values, scales = (outputs, inputs), (-(-outputs // FP8_BLOCK), -(-inputs // FP8_BLOCK))
        else:
            nibbles = 2 * self.values_dtype.itemsize
            values, scales = (outputs, inputs // nibbles), (outputs, inputs // self.group)
        return (
            Part(f"{name}_{self.format}", (experts, *values), self.values_dtype),
            Part(f"{name}_scale", (experts, *scales), self.scales_dtype),
        )

    def quantize(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        if self.format == "fp8":
            blocks = Fp8Weights.quantize(weights, self.values_dtype)
            return blocks.values, blocks.scales
        if self.format == "mxfp4":
            groups = Mxfp4Weights.quantize(weights)
            return groups.values, groups.scales
        packed = Int4Weights.quantize(weights, self.group, self.scales_dtype)
        return packed.values.contiguous().view(self.values_dtype), packed.scales


def choose_quantization(
    exchange: Exchange, intermediate: int, weight_format: object, group: object, group_name: str
) -> Quantization:
    format = require_choice("weight_format", weight_format, *FORMATS)
    size = require_int(group_name, group, 1, 1 << 20)
    sizes = {"fp8": (FP8_BLOCK,), "int4": INT4_GROUPS, "mxfp4": (MXFP4_GROUP,)}[format]
    if format == "mxfp4" and size == DEFAULT_GROUP:  # it has only one, so none need be given
        size = MXFP4_GROUP
    if size not in sizes:
        listed = " or ".join(map(str, sizes))
        raise InputError(f"{group_name} is {size}; for {format} it must be {listed}")
    if format == "fp8":
        dtype = fp8.weights_dtype(exchange.group.device)
        if dtype is None:
            gpu = fp8.architecture(exchange.group.device)
            raise InputError(
                f"weight_format is 'fp8', which {gpu} lacks; it must be 'int4' or 'mxfp4'"
            )
        return Quantization(format, size, dtype, torch.float32)
    for name, inputs in (("hidden", exchange.hidden), ("intermediate", intermediate)):
        if inputs % size:
            fitting = [str(n) for n in sizes if exchange.hidden % n == intermediate % n == 0]
            remedy = (
                f"as {' or '.join(fitting)} does" if fitting else f"and none of {format}'s does"
            )
            raise InputError(
                f"{group_name} is {size}, and {name} is {inputs}; the group must divide both hidden"
                f" and intermediate, {remedy}"
            )
    if format == "mxfp4":
        return Quantization(format, size, torch.uint8, torch.uint8)
    return Quantization(format, size, torch.int32, exchange.dtype)


def require_precision_name(precision: object) -> None:
    if precision is not None and not (isinstance(precision, str) and precision == "fp8"):
        raise InputError(f"precision is {precision!r}; it must be None or 'fp8'")


def require_precision(precision: object, exchange: Exchange, weight_format: str | None) -> None:
    require_precision_name(precision)
    if precision is None:
        return
    if fp8.weights_dtype(exchange.group.device) is None:
        gpu = fp8.architecture(exchange.group.device)
        raise InputError(f"precision is 'fp8', which {gpu} lacks; it must be None")
    if weight_format not in (None, "fp8"):
        raise InputError(
            f"precision is 'fp8', and the weights are {weight_format}; they must be plain or FP8"
        )


def require_packed_sums(exchange: Exchange) -> None:
    device, start = exchange.group.device, "quantize_combine is True, but"
    if fp8.native_dtype(device) is None:
        raise InputError(f"{start} {fp8.architecture(device)} has no FP8")
    if exchange.exact:
        raise InputError(f"{start} the exchange is exact, and so adds each slot's row unrounded")
    if exchange.hidden % 16:
        raise InputError(f"{start} hidden is {exchange.hidden}; it must be a multiple of 16")


def conversion_fault(found: torch.dtype, target: torch.dtype, *, exact: bool) -> str | None:
    """What a stored tensor's dtype must be, unless it can be loaded into `target`.

    Quantised values mean nothing without their scales, and `exact` ones must not be rounded.
    The other e4m3 format is converted together with its scales.
    """
    if found is target or (exact and found in E4M3_FORMATS and target in E4M3_FORMATS):
        return None
    if not is_plain(target):
        return str(target)
    if exact:
        widens = is_plain(found) and torch.promote_types(found, target) is target
        return None if widens else str(target)
    return None if is_plain(found) else "a float type of 16 bits or more"
