"""What the experts' ops have in common. Their arguments can only be tensors and plain values."""

from typing import NamedTuple

import torch
from torch import Tensor

from ep._base.errors import InputError
from ep.exchange import fp8
from ep.exchange.layer import Layer
from ep.gemm.problems import Groups, Weights
from ep.gemm.quantized import FP8_BLOCK, Fp8Weights, Int4Weights


class Projection(NamedTuple):
    weights: Tensor  # [L, outputs, inputs], or the values of quantised weights
    scales: Tensor | None
    bias: Tensor | None


def groups_of(layer: Layer, plan: Tensor, host_counts: Tensor | None) -> Groups:
    """A static batch has no `host_counts`; its surplus rows hold anything, in the results too."""
    offsets = plan[: layer.checks.local_experts + 1]
    return Groups(offsets, None if host_counts is None else host_counts.tolist())


def takes_fp8_rows(weights: Tensor, rows: torch.dtype | None, code: int) -> bool:
    """Whether the first GEMM takes such rows as they arrive."""
    format = fp8.format_of(code)
    return weights.dtype is rows and format.block == FP8_BLOCK and not format.packed


def scales_by_row(code: int) -> int:
    """The format that gives the same values, with the scales by row."""
    return code and fp8.format_of(code)._replace(scale_layout="row").code()


def dequantized(rows: Tensor, scales: Tensor | None, code: int, dtype: torch.dtype) -> Tensor:
    if scales is None:
        return rows
    return fp8.dequantize(rows, scales, fp8.format_of(code).block, dtype).contiguous()


def weights_operand(values: Tensor, scales: Tensor | None) -> Weights:
    if scales is None:
        return values
    if values.dtype is torch.int32:
        return Int4Weights(values.view(torch.uint8), scales)
    return Fp8Weights(values, scales)


def require_trainable(weights: Tensor, grad: Tensor) -> None:
    """For the backward ops' kernels: a compiler traces a backward pass that may never be run."""
    if weights.dtype is not grad.dtype:
        raise InputError(
            "experts with quantised weights are for inference, and have no backward pass; train a"
            " layer without weight_format, or detach this one's result"
        )
