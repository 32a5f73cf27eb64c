"""One linear layer per expert, over rows that are grouped by expert, and its gradients.

With L experts, `x` is [rows, inputs], `grad` is [rows, outputs], `weights` is [L, outputs, inputs]
and `bias` is [L, outputs]. All are contiguous and of one dtype. Sums are in f32 and deterministic.
Rows from `offsets[L]` on are surplus: they are neither read nor written.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch

from ep.gemm.looped import LoopedEngine, has_cpu_kernels
from ep.gemm.lt import LtEngine

__all__ = [
    "Groups",
    "expert_bias_gradient",
    "expert_input_gradient",
    "expert_linear",
    "expert_weight_gradient",
    "has_cpu_kernels",
]


class Groups(NamedTuple):
    """Which rows belong to which expert."""

    # int32 [L + 1] on the rows' device, from 0: expert e has rows offsets[e]:offsets[e + 1].
    offsets: torch.Tensor
    # The same as counts, or None when the host must not wait (static calls, graph capture).
    host_counts: Sequence[int] | None


def expert_linear(
    x: torch.Tensor,
    weights: torch.Tensor,
    bias: torch.Tensor | None,
    groups: Groups,
    out: torch.Tensor,
) -> torch.Tensor:
    """`out[rows of e] = x[rows of e] @ weights[e].T + bias[e]`."""
    if out.numel():
        _engine(groups).linear(x, weights, bias, out)
    return out


def expert_input_gradient(
    grad: torch.Tensor, weights: torch.Tensor, groups: Groups, out: torch.Tensor
) -> torch.Tensor:
    """`out[rows of e] = grad[rows of e] @ weights[e]`."""
    if out.numel():
        _engine(groups).input_gradient(grad, weights, out)
    return out


def expert_weight_gradient(
    grad: torch.Tensor, x: torch.Tensor, groups: Groups, out: torch.Tensor
) -> torch.Tensor:
    """`out[e] = grad[rows of e].T @ x[rows of e]`, which is zero for an empty expert."""
    if out.numel():
        _engine(groups).weight_gradient(grad, x, out)
    return out


def expert_bias_gradient(grad: torch.Tensor, groups: Groups, out: torch.Tensor) -> torch.Tensor:
    """`out[e] = grad[rows of e].sum(0)`, which is zero for an empty expert."""
    if out.numel():
        _engine(groups).bias_gradient(grad, out)
    return out


class _Engine(Protocol):
    def linear(
        self, x: torch.Tensor, weights: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor
    ) -> None: ...

    def input_gradient(
        self, grad: torch.Tensor, weights: torch.Tensor, out: torch.Tensor
    ) -> None: ...

    def weight_gradient(self, grad: torch.Tensor, x: torch.Tensor, out: torch.Tensor) -> None: ...

    def bias_gradient(self, grad: torch.Tensor, out: torch.Tensor) -> None: ...


def _engine(groups: Groups) -> _Engine:
    offsets, counts = groups
    if offsets.is_cpu:
        return LoopedEngine(offsets.diff().tolist() if counts is None else counts)
    if counts is not None:
        return LtEngine(counts)
    from ep.gemm.grouped import GroupedEngine  # Triton is optional, and slow to import

    return GroupedEngine(offsets)
