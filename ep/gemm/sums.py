"""The gradient of the experts' biases."""

import torch
from torch import Tensor

from ep.gemm.portable import takes_triton
from ep.gemm.problems import Groups


def sum_rows(grad: Tensor, groups: Groups, out: Tensor) -> None:
    """`out[e] = grad[rows of e].sum(0)`, summed in f32, which is zero for an empty expert."""
    if not out.numel():
        return
    if takes_triton(groups):
        from ep.gemm.portable import passes

        passes.sum_rows(grad, groups.offsets, out)
        return
    counts = groups.offsets.diff().tolist() if groups.host_counts is None else groups.host_counts
    for expert, rows in enumerate(grad[: sum(counts)].split(list(counts))):
        out[expert] = rows.sum(0, dtype=torch.float32)
