"""The CPU's engine: a loop over experts, on torch's own GEMMs."""

import dataclasses
import functools
import itertools
from collections.abc import Container, Iterator

import torch
from torch import Tensor

from ep._base.torch_private import has_cpu_kernels
from ep.gemm import unfused
from ep.gemm.engine import Engine, Traits, Unsupported
from ep.gemm.problems import Gemm, WeightGradient, is_quantized, rows_of, spans

_WORTH_CONVERTING = 16  # rows; below this, converting the weights costs more than it saves


class CpuEngine(Engine):
    name = "cpu"

    def plan(self, problem: Gemm, requested: Traits) -> Traits:
        if not problem.out.is_cpu:
            raise Unsupported(self.name, "tensors on a GPU")
        requested.require_only(self.name, "split_k")
        return Traits(split_k=requested.split_k or 1)

    def run(self, problem: Gemm, traits: Traits) -> None:
        groups = problem.groups._replace(host_counts=problem.groups.counts())
        problem = dataclasses.replace(problem, groups=groups)
        unfused.run(problem, lambda plain: _multiply(plain, traits.split_k or 1))
        zero_idle_experts(problem)


def operands_by_expert(
    problem: Gemm, only: Container[int] | None = None
) -> Iterator[tuple[Tensor, Tensor, Tensor | None, Tensor]]:
    """The a, b, bias and out of `out = a @ b + bias`, for each expert that has rows."""
    for expert, rows in spans(problem.groups.host_counts):
        if rows.stop == rows.start or (only is not None and expert not in only):
            continue
        if isinstance(problem, WeightGradient):
            if is_quantized(problem):  # whose blocks are numbered by their rows' offsets
                rows = slice(*problem.groups.offsets[expert : expert + 2].tolist())
            grad, x = (rows_of(each, expert, rows) for each in (problem.grad, problem.x))
            yield grad.T, x, None, problem.out[expert]
            continue
        x, weights = (
            part if isinstance(part, Tensor) else part.dequantize(torch.float32)
            for part in (problem.x[rows], problem.weights[expert])
        )
        bias = None if problem.bias is None else problem.bias[expert]
        yield x, weights.T, bias, problem.out[rows]


def multiply_in(
    dtype: torch.dtype, a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor, parts: int = 1
) -> None:
    """Converts the operands first, and splits the sum into parts."""
    pairs = zip(a.to(dtype).tensor_split(parts, 1), b.to(dtype).tensor_split(parts), strict=True)
    # Autocast would narrow the operands again, were it not for `out`.
    sums = (torch.mm(left, right, out=left.new_empty(out.shape)) for left, right in pairs)
    wide = functools.reduce(Tensor.add_, sums)
    out.copy_(wide if bias is None else wide.add_(bias))


def zero_idle_experts(problem: Gemm) -> None:
    """What a loop over the experts with rows leaves to do."""
    if isinstance(problem, WeightGradient):
        first = 0
        for is_busy, run in itertools.groupby(problem.groups.counts(), key=bool):
            end = first + len(list(run))
            if not is_busy:
                problem.out[first:end].zero_()
            first = end


def _multiply(problem: Gemm, parts: int) -> None:
    for a, b, bias, out in operands_by_expert(problem):
        if a.stride(1) == 1:
            a = a.contiguous()  # torch's AMX kernels read the gaps between rows, which may hold NaN
        rows = len(b if isinstance(problem, WeightGradient) else a)
        # torch's fallback keeps up only with few rows, and only if it reads `b` along its columns.
        is_slow = (rows >= _WORTH_CONVERTING or b.stride(0) != 1) and not has_cpu_kernels(out.dtype)
        if is_slow or parts > 1 or not a.dtype == b.dtype == out.dtype:
            multiply_in(torch.float32, a, b, bias, out, min(parts, len(b)))
        elif bias is None:
            torch.mm(a, b, out=out)
        else:
            torch.addmm(bias, a, b, out=out)
