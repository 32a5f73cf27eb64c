"""Compares a product's results with sums in f64."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ep.gemm.cpu import spans
from ep.gemm.problems import Gemm, GroupedGemm, WeightGradient, Weights
from ep.gemm.quantized import Fp8Rows

_LEAST_TOLERANCE = 1e-5
_CHUNK = 1 << 26


class Verdict(NamedTuple):
    error: float  # of the worst value, relative to the largest of its expert; NaN counts as inf
    tolerance: float
    stray_writes: int  # between rows, or in surplus ones

    @property
    def right(self) -> bool:
        return self.error <= self.tolerance and not self.stray_writes


def counts_of(product: Gemm) -> list[int]:
    return list(product.groups.offsets.diff().tolist())


def poison(product: Gemm) -> None:
    """So that neither an earlier result nor lucky zeros can pass for this one."""
    for result in _results(product):
        _storage(result).fill_(math.nan)


def check(product: Gemm) -> Verdict:
    """For a product that was poisoned and then run."""
    error = growth = 0.0
    written = 0
    for found, expected, typical in _comparisons(product):
        # A random sum may cancel to nothing, and is no more exact for that.
        scale = max(float(expected.abs().max()), typical, torch.finfo(found.dtype).tiny)
        worst = float((expected - found).abs_().max()) / scale
        error = max(error, math.inf if math.isnan(worst) else worst)
        growth = max(growth, scale / typical if typical else 1)
        written += _numbers_in(found)
    everywhere = sum(_numbers_in(_storage(result)) for result in _results(product))
    return Verdict(error, _tolerance(product, growth), everywhere - written)


def _tolerance(product: Gemm, growth: float) -> float:
    """One rounding errs by half an eps. Sums in f32 err most when all terms have one sign."""
    eps = torch.finfo(product.out.dtype).eps
    if isinstance(product, WeightGradient):
        terms, factor = max(counts_of(product)), 1
    else:
        terms, factor = product.x.shape[1], 1 if product.activation is None else 3
        eps *= 1 if isinstance(product.weights, Tensor) else 2  # they may be rounded as they widen
    return max(factor * (eps + 2**-24 * min(math.sqrt(terms) * growth, terms)), _LEAST_TOLERANCE)


def _comparisons(product: Gemm) -> Iterator[tuple[Tensor, Tensor, float]]:
    """Each expert's results, what they should be, and the size of a sum with random signs."""
    for expert, rows in spans(counts_of(product)):
        if isinstance(product, WeightGradient):
            yield product.out[expert], *_multiply(product.grad[rows].T, product.x[rows])
        elif rows.stop > rows.start:
            sums, typical = _multiply(product.x[rows], _wide(product.weights[expert]).T)
            if product.bias is not None:
                sums += product.bias[expert]
            activation, kept = product.activation, product.preactivation
            if activation is not None and kept is not None and product.backward:
                sums = activation.gradient(kept[rows].double(), sums)
            elif activation is not None:
                if kept is not None:
                    yield kept[rows], sums, typical
                sums = activation(sums)
            yield product.out[rows], sums, typical


def _multiply(left: Tensor | Fp8Rows, right: Tensor) -> tuple[Tensor, float]:
    a, b = _wide(left), _wide(right)
    sums = a @ b
    return sums, float(a.norm() * b.norm()) / math.sqrt(max(a.shape[1], 1) * sums.numel())


def _wide(operand: Weights | Fp8Rows) -> Tensor:
    return (operand if isinstance(operand, Tensor) else operand.dequantize(torch.float32)).double()


def _results(product: Gemm) -> list[Tensor]:
    kept = product.preactivation if isinstance(product, GroupedGemm) else None
    is_written = isinstance(product, GroupedGemm) and not product.backward
    return [product.out, kept] if kept is not None and is_written else [product.out]


def _storage(result: Tensor) -> Tensor:
    return result.as_strided((result.untyped_storage().nbytes() // result.itemsize,), (1,), 0)


def _numbers_in(values: Tensor) -> int:
    """In parts, since torch counts in 64 bits for each element."""
    parts = values.split(_CHUNK if values.dim() == 1 else max(_CHUNK // values.shape[1], 1))
    return values.numel() - sum(int(part.isnan().sum()) for part in parts)
