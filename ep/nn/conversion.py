"""From the matrices of one expert's projection, in any stored format, to a layer's format."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ep._base.errors import InputError
from ep.gemm.quantized import (
    E4M3_FORMATS,
    E8M0_NAN,
    FNUZ_NAN,
    FP8_BLOCK,
    MXFP4_GROUP,
    Fp8Weights,
    Int4Weights,
    Mxfp4Weights,
    Quantized,
    powers_of_two,
)
from ep.nn.arguments import is_plain
from ep.nn.formats import Quantization, conversion_fault

_E8M0 = (torch.uint8, torch.float8_e8m0fnu)
_E2M1_PAIRS = (torch.uint8, torch.int8, torch.float4_e2m1fn_x2)
FORMAT_NAMES = {Fp8Weights: "fp8", Int4Weights: "int4", Mxfp4Weights: "mxfp4"}
_REMEDY = "load it into a layer without weight_format, and then call quantize_weights"


class Fp8ByOutput(NamedTuple):
    values: Tensor
    scales: Tensor  # [outputs, 1]

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        return (self.values.float() * self.scales).to(dtype)


class Matrix(NamedTuple):
    key: str
    weights: Tensor | Quantized | Fp8ByOutput


def read(entries: Sequence[tuple[str, Tensor]], shape: tuple[int, int]) -> Matrix:
    """`entries` are the values and any scales, with their keys. Their types tell the format."""
    (key, values), (outputs, inputs) = entries[0], shape
    if len(entries) == 1:
        return Matrix(key, require_plain(key, values, shape))
    scales_key, scales = entries[1]
    if values.dtype in E4M3_FORMATS:
        refuse_nan(key, _require_shape(key, values, shape))
        return Matrix(key, _fp8(values, scales_key, scales))
    if values.dtype is torch.int32:
        _require_shape(key, values, (outputs, inputs // 8))
        groups = scales.shape[-1] if scales.dim() == 2 and scales.shape[-1] else 1
        require_plain(scales_key, scales, (outputs, groups if inputs % groups == 0 else 1))
        return Matrix(key, Int4Weights(values.contiguous().view(torch.uint8), scales))
    if values.dtype not in _E2M1_PAIRS:
        raise InputError(f"{key} has dtype {values.dtype}; with {scales_key} it must be quantised")
    if scales.dtype not in _E8M0:
        raise InputError(f"{scales_key} has dtype {scales.dtype}; MXFP4's must be e8m0 or uint8")
    _require_shape(key, values, (outputs, inputs // 2))
    _require_shape(scales_key, scales, (outputs, inputs // MXFP4_GROUP))
    refuse_nan(scales_key, scales.view(torch.float8_e8m0fnu))
    return Matrix(key, Mxfp4Weights(values.view(torch.uint8), scales.view(torch.uint8)))


def _fp8(values: Tensor, key: str, scales: Tensor) -> Fp8Weights | Fp8ByOutput:
    blocks = tuple(-(-size // FP8_BLOCK) for size in values.shape)
    if scales.dtype in _E8M0:
        refuse_nan(key, scales.view(torch.float8_e8m0fnu))
        scales = powers_of_two(scales.view(torch.uint8))
    scales = require_plain(key, scales, scales.shape).float()
    if scales.numel() == 1:
        return Fp8Weights(values, scales.reshape(1, 1).expand(blocks))
    if scales.shape in ((len(values),), (len(values), 1)):
        return Fp8ByOutput(values, scales.view(-1, 1))
    return Fp8Weights(values, _require_shape(key, scales, blocks))


def require_plain(key: str, value: Tensor, shape: Sequence[int]) -> Tensor:
    if not is_plain(value.dtype):
        raise InputError(
            f"{key} has dtype {value.dtype}; it must be a float type of 16 bits or more, or come"
            " with its scales"
        )
    return _require_shape(key, value, shape)


def _require_shape(key: str, value: Tensor, shape: Sequence[int]) -> Tensor:
    if value.shape != tuple(shape):
        raise InputError(
            f"an expert's {key} has shape {list(value.shape)}; it must be {list(shape)}"
        )
    return value


def refuse_nan(key: str, value: Tensor) -> None:
    if value.is_meta or value.dtype not in (*E4M3_FORMATS, torch.float8_e8m0fnu):
        return
    bits = value.view(torch.uint8)
    if value.dtype is torch.float8_e4m3fnuz:
        if (bits == FNUZ_NAN).any():  # torch.distributed.checkpoint casts without a word
            raise InputError(
                f"{key} holds NaN, as after a cast from float8_e4m3fn, whose values go up to 448;"
                " it must be given uncast, to load_state_dict or load_safetensors"
            )
    # The wgmma engine would take either for a large number.
    elif (bits & 0x7F == 0x7F if value.dtype is torch.float8_e4m3fn else bits == E8M0_NAN).any():
        raise InputError(f"{key} holds NaN; it must hold numbers")


def refuse_stored_nan(key: str, value: Tensor) -> None:
    """For a layer's own entries, among which scales of one byte are MXFP4's."""
    is_e8m0 = value.dtype is torch.uint8 and key.endswith("_proj_scale")
    refuse_nan(key, value.view(torch.float8_e8m0fnu) if is_e8m0 else value)


def joined(parts: Sequence[Tensor], interleaved: bool) -> Tensor:
    """A gate's and its partner's, along the outputs."""
    return torch.stack(tuple(parts), int(interleaved)).flatten(0, 1) if parts[1:] else parts[0]


def prepare(
    matrices: Sequence[Matrix],
    interleaved: bool,
    quantization: Quantization | None,
    dtype: torch.dtype,
    device: torch.device,
) -> Callable[[], tuple[Tensor, ...]]:
    """Checks now, and converts later, to values of `dtype` and any scales."""
    weights = [matrix.weights for matrix in matrices]
    plain = [each for each in weights if isinstance(each, Tensor)]
    if quantization is None:
        return lambda: (joined([_dequantized(each, dtype) for each in weights], interleaved),)
    if len(plain) == len(weights):
        return lambda: quantization.quantize(joined(plain, interleaved).to(device))
    stored = [_require_format(each, quantization, len(matrices), interleaved) for each in matrices]

    def as_they_are() -> tuple[Tensor, Tensor]:
        values, scales = zip(*(_parts(each, quantization) for each in stored), strict=True)
        return joined(values, interleaved).view(dtype), joined(scales, interleaved)

    return as_they_are


def _dequantized(weights: Tensor | Quantized | Fp8ByOutput, dtype: torch.dtype) -> Tensor:
    return weights.to(dtype) if isinstance(weights, Tensor) else weights.dequantize(dtype)


def _require_format(
    matrix: Matrix, wanted: Quantization, parts: int, interleaved: bool
) -> Quantized:
    """Quantising twice would lose more than either format does, so the user must ask for that."""
    key, weights = matrix
    if isinstance(weights, Fp8ByOutput):
        raise InputError(f"{key} has a scale for each output, and a layer's are blocks; {_REMEDY}")
    if isinstance(weights, Tensor):
        raise InputError(f"{key} is plain, and the rest of its projection is not; {_REMEDY}")
    if (found := FORMAT_NAMES[type(weights)]) != wanted.format:
        raise InputError(
            f"{key} is {found}, and the layer is {wanted.format}; make it with"
            f" weight_format={found!r}, or without one"
        )
    if found == "fp8" and parts > 1 and (interleaved or len(weights.values) % FP8_BLOCK):
        raise InputError(f"{key} cannot share blocks of {FP8_BLOCK} with its partner; {_REMEDY}")
    if isinstance(weights, Int4Weights):
        if weights.group % wanted.group:
            raise InputError(
                f"{key} has groups of {weights.group}, and weight_group is {wanted.group}"
            )
        if needed := conversion_fault(weights.scales.dtype, wanted.scales_dtype, exact=True):
            raise InputError(f"{key} has {weights.scales.dtype} scales; they must be {needed}")
    return weights


def _parts(weights: Quantized, wanted: Quantization) -> tuple[Tensor, Tensor]:
    """The values' bytes, and their scales."""
    scales = weights.scales.to(wanted.scales_dtype)
    if isinstance(weights, Fp8Weights):
        weights = weights.converted(wanted.values_dtype)
        scales = weights.scales
    elif isinstance(weights, Int4Weights):
        scales = scales.repeat_interleave(weights.group // wanted.group, 1)
    return weights.values.view(torch.uint8), scales
