"""Compares a GEMM's results with sums in f64."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ep.gemm.problems import Gemm, GroupedGemm, WeightGradient, rows_of, spans
from ep.gemm.quantized import Fp8Rows
from ep.testing.operands import dequantized

_LEAST_TOLERANCE = 1e-5
_CHUNK = 1 << 26


class Accuracy(NamedTuple):
    error: float  # of the worst value, relative to the largest of its expert; NaN counts as inf
    tolerance: float
    stray_writes: int  # between rows, or in surplus ones

    @property
    def right(self) -> bool:
        return self.error <= self.tolerance and not self.stray_writes


def check(gemm: Gemm, run: Callable[[], object]) -> Accuracy:
    for result in _results(gemm):  # neither an earlier result nor lucky zeros must pass
        _storage(result).fill_(math.nan)
    run()
    error = growth = 0.0
    written = 0
    for found, expected, typical in _comparisons(gemm):
        # A random sum may cancel to nothing, and is no more exact for that.
        scale = max(float(expected.abs().max()), typical, torch.finfo(found.dtype).tiny)
        worst = float((expected - found).abs_().max()) / scale
        error = max(error, math.inf if math.isnan(worst) else worst)
        growth = max(growth, scale / typical if typical else 1)
        written += _numbers_in(found)
    everywhere = sum(_numbers_in(_storage(result)) for result in _results(gemm))
    return Accuracy(error, _tolerance(gemm, growth), everywhere - written)


def _tolerance(gemm: Gemm, growth: float) -> float:
    """One rounding errs by half an eps. Sums in f32 err most when all terms have one sign."""
    eps = torch.finfo(gemm.out.dtype).eps
    if isinstance(gemm, WeightGradient):
        terms, factor = max(gemm.groups.counts()), 1
    else:
        terms, factor = gemm.x.shape[1], 1 if gemm.activation is None else 3
        eps *= 1 if isinstance(gemm.weights, Tensor) else 2  # dequantising may round them
    return max(factor * (eps + 2**-24 * min(math.sqrt(terms) * growth, terms)), _LEAST_TOLERANCE)


def _comparisons(gemm: Gemm) -> Iterator[tuple[Tensor, Tensor, float]]:
    """Each expert's results, what they should be, and the size of a sum with random signs."""
    for expert, rows in spans(gemm.groups.counts()):
        if isinstance(gemm, WeightGradient):
            grad, x = (rows_of(each, expert, rows) for each in (gemm.grad, gemm.x))
            yield gemm.out[expert], *_multiply(grad.T, x)
        elif rows.stop > rows.start:
            sums, typical = _multiply(gemm.x[rows], dequantized(gemm.weights[expert]).T)
            if gemm.bias is not None:
                sums += gemm.bias[expert]
            activation, kept = gemm.activation, gemm.preactivation
            if activation is not None and kept is not None and gemm.backward:
                sums = activation.gradient(kept[rows].double(), sums)
            elif activation is not None:
                if kept is not None:
                    yield kept[rows], sums, typical
                sums = activation(sums)
            yield gemm.out[rows], sums, typical


def _multiply(left: Tensor | Fp8Rows, right: Tensor) -> tuple[Tensor, float]:
    a, b = dequantized(left).double(), right.double()
    sums = a @ b
    return sums, float(a.norm() * b.norm()) / math.sqrt(max(a.shape[1], 1) * sums.numel())


def _results(gemm: Gemm) -> list[Tensor]:
    if isinstance(gemm, GroupedGemm) and gemm.preactivation is not None and not gemm.backward:
        return [gemm.out, gemm.preactivation]
    return [gemm.out]


def _storage(result: Tensor) -> Tensor:
    return result.as_strided((result.untyped_storage().nbytes() // result.itemsize,), (1,), 0)


def _numbers_in(values: Tensor) -> int:
    """In parts, since torch counts in 64 bits for each element."""
    parts = values.split(_CHUNK if values.dim() == 1 else max(_CHUNK // values.shape[1], 1))
    return values.numel() - sum(int(part.isnan().sum()) for part in parts)
