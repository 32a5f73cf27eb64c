"""GEMMs without experts, rows, inputs or outputs, which no other engine need know of."""

import torch

from ep.gemm.engine import Traits
from ep.gemm.problems import Gemm, GroupedGemm, WeightGradient


class DegenerateEngine:
    name = "none"

    def plan(self, problem: Gemm, requested: Traits) -> Traits:
        return Traits()

    def candidates(self, problem: Gemm) -> list[Traits]:
        return [Traits()]

    def run(self, problem: Gemm, traits: Traits) -> None:
        if isinstance(problem, WeightGradient):
            problem.out.zero_()
        elif problem.out.numel() and problem.weights.shape[0] and not problem.weights.shape[2]:
            _finish_empty_sums(problem)


ENGINE = DegenerateEngine()


def _finish_empty_sums(problem: GroupedGemm) -> None:
    """Goes by the offsets on the device, so that it can be captured."""
    out, offsets, kept = problem.out, problem.groups.offsets, problem.preactivation
    experts, outputs, _ = problem.weights.shape
    rows = torch.arange(len(out), dtype=offsets.dtype, device=out.device)
    is_real = (rows < offsets[-1])[:, None]
    if problem.bias is None:
        result = out.new_zeros((len(out), outputs))
    else:
        owners = torch.searchsorted(offsets[1:].contiguous(), rows, right=True)
        result = problem.bias[owners.clamp(max=experts - 1)]
    if problem.activation is not None and problem.backward:
        assert kept is not None
        result = problem.activation.gradient(kept, result)
    elif problem.activation is not None:
        if kept is not None:
            kept.copy_(result.where(is_real, kept))
        result = problem.activation(result)
    out.copy_(result.where(is_real, out))
