"""Passes beside a GEMM: an activation that an engine cannot fuse, bias sums and dequantising."""

from collections.abc import Callable

import torch
from torch import Tensor

from ep.gemm.portable import takes_triton, why_no_triton
from ep.gemm.problems import Gemm, GroupedGemm, Groups, WeightGradient
from ep.gemm.quantized import Quantized


def without_activation(problem: Gemm) -> Gemm:
    """The GEMM whose result is the activation's input."""
    if isinstance(problem, WeightGradient) or problem.activation is None:
        return problem
    sums = problem.preactivation
    if sums is None or problem.backward:
        sums = problem.out.new_empty((len(problem.out), problem.shape[1]))
    return problem.bare(sums)


def run(problem: Gemm, multiply: Callable[[Gemm], None]) -> None:
    """`multiply` gets the GEMM without its activation."""
    multiply(plain := without_activation(problem))
    if isinstance(problem, WeightGradient) or (activation := problem.activation) is None:
        return
    if takes_triton(problem.groups):
        from ep.gemm.portable import passes

        passes.finish_rows(plain.out, 1, problem)
        return
    real = slice(sum(problem.groups.counts()))
    if problem.backward:
        assert problem.preactivation is not None
        problem.out[real] = activation.gradient(problem.preactivation[real], plain.out[real])
    else:
        problem.out[real] = activation(plain.out[real])


def weigh_gradient(sums: Tensor, problem: GroupedGemm) -> None:
    """Makes the results of a backward GEMM with a weighting, from those of the bare GEMM."""
    activation, kept = problem.activation, problem.preactivation
    assert activation is not None and kept is not None and problem.weighting is not None
    if takes_triton(problem.groups):
        from ep.gemm.portable import passes

        passes.weigh_gradient(sums, problem)
        return
    (weights, activated, dots), real = problem.weighting, slice(sum(problem.groups.counts()))
    grad, factors = sums[real].float(), 1 if weights is None else weights[real, None]
    problem.out[real] = activation.gradient(kept[real], grad * factors)
    values = activation(kept[real].float())
    if activated is not None:
        activated[real] = values * factors
    if dots is not None:
        dots[0, real], dots[1:, real] = (grad * values).sum(1), 0


def sum_rows(grad: Tensor, groups: Groups, out: Tensor) -> None:
    """`out[e] = grad[rows of e].sum(0)`, summed in f32, which is zero for an empty expert."""
    if not out.numel():
        return
    if takes_triton(groups):
        from ep.gemm.portable import passes

        passes.sum_rows(grad, groups.offsets, out)
        return
    counts = list(groups.counts())
    for expert, rows in enumerate(grad[: sum(counts)].split(counts)):
        out[expert] = rows.sum(0, dtype=torch.float32)


def dequantize(weights: Quantized, dtype: torch.dtype) -> Tensor:
    out = weights.values.new_empty(weights.shape, dtype=dtype)
    if out.is_cuda and out.numel() and why_no_triton() is None:
        from ep.gemm.portable.dequantize import dequantize_all

        dequantize_all(weights, out)
    else:  # torch's temporaries have 32 bits
        for expert, own in enumerate(out):
            own.copy_(weights[expert].dequantize(dtype))
    return out
