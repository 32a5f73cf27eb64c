"""An activation as a pass of its own, for the engines that cannot fuse one."""

from collections.abc import Callable

from ep.gemm.portable import takes_triton
from ep.gemm.problems import GroupedGemm


def run_unfused(problem: GroupedGemm, multiply: Callable[[GroupedGemm], None]) -> None:
    """`multiply` gets the GEMM without its activation."""
    activation, out, kept = problem.activation, problem.out, problem.preactivation
    if activation is None:
        multiply(problem)
        return
    in_triton = takes_triton(problem.groups)
    if kept is None or problem.backward:
        sums = out.new_empty((out.shape[0], problem.weights.shape[1]))
    else:
        sums = kept
    multiply(GroupedGemm(problem.x, problem.weights, problem.groups, sums, problem.bias))
    if in_triton:
        from ep.gemm.portable import passes

        passes.finish_rows(sums, 1, problem)
        return
    offsets, counts = problem.groups
    real = slice(int(offsets[-1]) if counts is None else sum(counts))
    if problem.backward:
        assert kept is not None
        out[real] = activation.gradient(kept[real], sums[real])
    else:
        out[real] = activation(sums[real])
