"""The CPU's engine: a loop over experts, on torch's own GEMMs."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ep.gemm.engine import Traits, Unsupported
from ep.gemm.problems import Gemm, GroupedGemm, WeightGradient, Weights
from ep.gemm.quantized import Fp8Rows
from ep.gemm.unfused import run_unfused

_WORTH_WIDENING = 16  # rows; below this, converting the weights costs more than it saves


@functools.cache
def has_cpu_kernels(dtype: torch.dtype) -> bool:
    """Without them, torch's 16-bit GEMMs are several times slower than f32."""
    if dtype is torch.float32:
        return True
    query = "_is_mkldnn_bf16_supported" if dtype is torch.bfloat16 else "_is_mkldnn_fp16_supported"
    return torch.backends.mkldnn.is_available() and bool(getattr(torch.ops.mkldnn, query)())


class CpuEngine:
    name = "cpu"

    def plan(self, problem: Gemm, requested: Traits) -> Traits:
        if not problem.out.is_cpu:
            raise Unsupported(self.name, "tensors on a GPU")
        requested.require_only(self.name, "split_k")
        return Traits(split_k=requested.split_k or 1)

    def candidates(self, problem: Gemm) -> list[Traits]:
        return [Traits(split_k=1)]

    def run(self, problem: Gemm, traits: Traits) -> None:
        groups, parts = problem.groups, traits.split_k or 1
        if groups.host_counts is None:
            groups = groups._replace(host_counts=groups.offsets.diff().tolist())
            problem = dataclasses.replace(problem, groups=groups)
        if isinstance(problem, WeightGradient):
            _weight_gradient(problem, parts)
        else:
            run_unfused(problem, lambda plain: _grouped_gemm(plain, parts))


def spans(counts: Sequence[int] | None) -> Iterator[tuple[int, slice]]:
    """Each expert and its rows."""
    assert counts is not None
    start = 0
    for expert, count in enumerate(counts):
        yield expert, slice(start, start + count)
        start += count


def _grouped_gemm(problem: GroupedGemm, parts: int) -> None:
    for expert, rows in spans(problem.groups.host_counts):
        if count := rows.stop - rows.start:
            x, weights = _values(problem.x[rows]), _values(problem.weights[expert])
            bias = None if problem.bias is None else problem.bias[expert]
            _multiply(x, weights.T, bias, problem.out[rows], count, parts)


def _weight_gradient(problem: WeightGradient, parts: int) -> None:
    for expert, rows in spans(problem.groups.host_counts):
        if count := rows.stop - rows.start:
            _multiply(
                problem.grad[rows].T, problem.x[rows], None, problem.out[expert], count, parts
            )
        else:
            problem.out[expert].zero_()


def _values(operand: Weights | Fp8Rows) -> Tensor:
    return operand if isinstance(operand, Tensor) else operand.dequantize(torch.float32)


def _multiply(
    a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor, rows: int, parts: int
) -> None:
    # torch's fallback keeps up only with few rows, and only if it reads `b` along its columns.
    is_slow = (rows >= _WORTH_WIDENING or b.stride(0) != 1) and not has_cpu_kernels(out.dtype)
    if is_slow or parts > 1 or not a.dtype == b.dtype == out.dtype:
        parts = min(parts, len(b))
        pairs = zip(a.float().tensor_split(parts, 1), b.float().tensor_split(parts), strict=True)
        # Autocast would narrow the operands again, were it not for `out`.
        sums = (torch.mm(left, right, out=left.new_empty(out.shape)) for left, right in pairs)
        wide = functools.reduce(Tensor.add_, sums)
        out.copy_(wide if bias is None else wide.add_(bias))
    elif bias is None:
        torch.mm(a, b, out=out)
    else:
        torch.addmm(bias, a, b, out=out)
