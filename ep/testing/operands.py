"""Makes a GEMM's operands from a seed. Whatever an engine must not read is NaN."""

import itertools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ep._base.errors import InputError
from ep.exchange.fp8 import weights_dtype
from ep.gemm.activations import Activation
from ep.gemm.ffn import Network
from ep.gemm.problems import Groups, Weights
from ep.gemm.quantized import (
    MXFP4_GROUP,
    Fp8Columns,
    Fp8Rows,
    Fp8Weights,
    Int4Weights,
    Mxfp4Weights,
    Quantized,
)
from ep.testing.models import Model

INITS = ("uniform", "monotonic", "constant", "zero")
_SKEW = 0.5  # makes the busiest of 32 experts about 2.5 times the mean, as in real routing


@dataclass(frozen=True)
class Types:
    dtype: torch.dtype  # of all that is not quantised
    weights: str | None = None  # "fp8", "int4" or "mxfp4"
    group: int = 128
    fp8_rows: bool = False

    @property
    def weight_size(self) -> float:
        return {"fp8": 1, "int4": 0.5, "mxfp4": 0.5, None: self.dtype.itemsize}[self.weights]

    def __str__(self) -> str:
        name = str(self.dtype).removeprefix("torch.")
        if self.weights is None:
            return name
        weights = f"int4 weights in groups of {self.group}" if self.weights == "int4" else None
        rows = f"fp8 rows, {name} results" if self.fp8_rows else f"{name} rows"
        return f"{weights or f'{self.weights} weights'}, {rows}"


def ragged_counts(experts: int, rows: int) -> list[int]:
    """They add up to `rows`."""
    draws = torch.randn(experts, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    ends = ((draws * _SKEW).softmax(0).cumsum(0) * rows).round().long().tolist()
    return [end - start for start, end in itertools.pairwise([0, *ends])]


class Maker:
    def __init__(self, device: torch.device, types: Types, init: str = "uniform") -> None:
        self._device, self._types, self._init = device, types, init
        self._random = torch.Generator(device).manual_seed(0)

    def network(self, model: Model, experts: int) -> Network:
        hidden, wide = model.hidden, 2 * model.intermediate
        return Network(
            self.weights(experts, wide, hidden),
            self.weights(experts, hidden, model.intermediate),
            Activation(model.activation),
            *(self.matrix(experts, width) if model.bias else None for width in (wide, hidden)),
        )

    def groups(self, counts: list[int], static: bool) -> Groups:
        ends = [0, *itertools.accumulate(counts)]
        offsets = torch.tensor(ends, dtype=torch.int32, device=self._device)
        return Groups(offsets, None if static else counts)

    def empty(
        self, *shape: int, stride: int | None = None, dtype: torch.dtype | None = None
    ) -> Tensor:
        whole = (*shape[:-1], stride or shape[-1])
        values = torch.full(whole, math.nan, dtype=dtype or self._types.dtype, device=self._device)
        return values[..., : shape[-1]]

    def matrix(
        self, rows: int, width: int, stride: int | None = None, surplus: int = 0, terms: int = 1
    ) -> Tensor:
        """Scaled so that a random sum of `terms` terms stays near 1."""
        matrix = self.empty(rows + surplus, width, stride=stride)
        self._fill(matrix[:rows], terms)
        return matrix

    def rows(
        self, rows: int, width: int, stride: int | None = None, surplus: int = 0
    ) -> Tensor | Fp8Rows:
        if not self._types.fp8_rows:
            return self.matrix(rows, width, stride, surplus)
        real = Fp8Rows.quantize(self.matrix(rows, width), self.fp8())
        made = Fp8Rows(
            self.empty(rows + surplus, width, stride=stride, dtype=self.fp8()),
            self.empty(rows + surplus, real.scales.shape[1], dtype=torch.float32),
        )
        made.values[:rows], made.scales[:rows] = real.values, real.scales
        return made

    def weights(
        self,
        experts: int,
        outputs: int,
        inputs: int,
        stride: int | None = None,
        transposed: bool = False,
    ) -> Weights:
        if self._types.weights is not None:
            return self._quantized(experts, outputs, inputs)
        sizes = (inputs, outputs) if transposed else (outputs, inputs)
        weights = self.empty(experts, *sizes, stride=stride)
        self._fill(weights.flatten(0, 1), inputs)
        return weights.mT if transposed else weights

    def _quantized(self, experts: int, outputs: int, inputs: int) -> Weights:
        """An expert at a time, since the whole may not fit in 32 bits."""
        types = self._types
        group = MXFP4_GROUP if types.weights == "mxfp4" else types.group
        if types.weights != "fp8" and inputs % group:
            raise InputError(
                f"the weights have {inputs} inputs; with {types.weights} they must be a multiple of"
                f" the group size, which is {group}"
            )

        def expert(number: int) -> Quantized:
            wide = self.empty(outputs, inputs)
            self._fill(wide, inputs, number, experts)
            if types.weights == "fp8":
                return Fp8Weights.quantize(wide, self.fp8())
            if types.weights == "mxfp4":
                return Mxfp4Weights.quantize(wide)
            return Int4Weights.quantize(wide, types.group, types.dtype)

        first = expert(0)
        made = type(first)(*(t.new_empty(experts, *t.shape) for t in (first.values, first.scales)))
        for number in range(experts):
            one = expert(number) if number else first
            made.values[number], made.scales[number] = one.values, one.scales
        return made

    def _fill(self, matrix: Tensor, terms: int, part: int = 0, parts: int = 1) -> None:
        """A monotonic fill rises from 0 through all the `parts`."""
        bound = terms**-0.5
        if self._init == "uniform":
            matrix.uniform_(-bound * 3**0.5, bound * 3**0.5, generator=self._random)
        elif self._init == "monotonic":
            rows, width = matrix.shape
            down = torch.arange(rows, device=self._device)[:, None] + part * rows
            across = torch.arange(1, width + 1, device=self._device) / width
            step = bound / (rows * parts)
            torch.add(down * step, across * step, out=matrix)
        else:
            matrix.fill_(bound if self._init == "constant" else 0)

    def fp8(self) -> torch.dtype:
        if (dtype := weights_dtype(self._device)) is None:
            raise InputError("this GPU has no FP8 GEMMs")
        return dtype


def dequantized(operand: Weights | Fp8Rows) -> Tensor:
    """The values that it stands for."""
    return operand if isinstance(operand, Tensor) else operand.dequantize(torch.float32)


def size_of(operand: Weights | Fp8Rows | Fp8Columns | None) -> int:
    """In bytes, without the gaps between rows."""
    if operand is None or isinstance(operand, Tensor):
        return 0 if operand is None else operand.numel() * operand.itemsize
    return size_of(operand.values) + size_of(operand.scales)
