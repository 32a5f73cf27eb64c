"""What an engine is asked to compute: one GEMM for each of L experts.

Rows are grouped by expert. Those from `offsets[L]` on are surplus: they may hold anything, never
reach a result, and are not written. Sums are in f32, without TF32, and deterministic. A matrix has
a last stride of 1 and any leading stride, unless its comment says otherwise. All floating-point
operands that are not quantised have `out`'s dtype.

A weighting, a transfer and a cast reach only an engine that fuses them. See `ep.gemm.fusions`.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ep._core import Transfer
from ep.gemm.activations import Activation
from ep.gemm.quantized import Fp8Columns, Fp8Rows, Quantized

Weights = Tensor | Quantized
DOT_COLUMNS = 128


class Groups(NamedTuple):
    """Which rows belong to which expert."""

    # int32 [L + 1] on the rows' device, from 0: expert e has rows offsets[e]:offsets[e + 1].
    offsets: Tensor
    # The same as counts, or None when the host must not wait (static calls, graph capture).
    host_counts: Sequence[int] | None

    def counts(self) -> Sequence[int]:
        """Waits for the device, unless the host has them."""
        return self.offsets.diff().tolist() if self.host_counts is None else self.host_counts


def spans(counts: Sequence[int] | None) -> Iterator[tuple[int, slice]]:
    """Each expert and its rows."""
    assert counts is not None
    ends = itertools.pairwise(itertools.accumulate(counts, initial=0))
    return enumerate(itertools.starmap(slice, ends))


class Weighting(NamedTuple):
    """Lets a backward GEMM start from a gradient that lacks the routing weights.

    With `a = activation(preactivation)`, its `out` is then the gradient for `weights * p`. Any of
    these may be None.
    """

    weights: Tensor | None  # f32 [rows]
    activated: Tensor | None  # gets `weights * a`
    dots: Tensor | None  # f32 [ceil(outputs / DOT_COLUMNS), rows]; they add up to `(p * a).sum(1)`


@dataclass(slots=True)
class GroupedGemm:
    """`p = x[rows of e] @ weights[e].T + bias[e]`, and then one of

    - `out = p`, without an activation;
    - `out = activation(p)`, and `preactivation = p` if that is given;
    - `out = activation.gradient(preactivation, p)`, if `backward`.

    An input's gradient is the same GEMM on `weights.mT`.
    """

    x: Tensor | Fp8Rows  # [rows, inputs]; FP8 only with FP8 weights
    weights: Weights  # [L, outputs, inputs]; of a tensor's last two strides, either is 1
    groups: Groups
    out: Tensor
    bias: Tensor | None = None  # [L, outputs], contiguous
    activation: Activation | None = None
    preactivation: Tensor | None = None
    backward: bool = False
    weighting: Weighting | None = None
    # Its rows move meanwhile. It may bring `x`, send `out`, or concern neither.
    transfer: Transfer | None = None
    sms: int | None = None  # the most that a grouped engine takes
    cast: Fp8Rows | None = None  # gets an activation's result; `out` may then hold anything

    def bare(self, out: Tensor) -> "GroupedGemm":
        """The GEMM whose result is `p`."""
        return GroupedGemm(self.x, self.weights, self.groups, out, self.bias, sms=self.sms)

    @property
    def transposed(self) -> bool:
        """Whether the weights lie as [L, inputs, outputs]."""
        return isinstance(self.weights, Tensor) and self.weights.stride(2) != 1

    @property
    def kind(self) -> str:
        return "transposed" if self.transposed else "forward"

    @property
    def shape(self) -> torch.Size:
        """Experts, outputs and inputs."""
        return self.weights.shape

    @property
    def matrices(self) -> list[Tensor]:
        """All operands but the scales and the bias, each with a last stride of 1."""
        x, weights = _values(self.x), _values(self.weights)
        kept = [] if self.preactivation is None else [self.preactivation]
        return [x, weights.mT if self.transposed else weights, self.out, *kept]


@dataclass(slots=True)
class WeightGradient:
    """`out[e] = grad[rows of e].T @ x[rows of e]`, which is zero for an empty expert."""

    grad: Tensor | Fp8Columns  # [rows, outputs]
    x: Tensor | Fp8Columns  # [rows, inputs], of the same kind
    groups: Groups
    out: Tensor  # [L, outputs, inputs]
    transfer: Transfer | None = None  # of other rows
    sms: int | None = None

    kind = "weight_gradient"

    @property
    def shape(self) -> torch.Size:
        return self.out.shape

    @property
    def matrices(self) -> list[Tensor]:
        return [_values(self.grad), _values(self.x), self.out]


# csrc/bindings/gemm.cpp reads their fields by name.
Gemm = GroupedGemm | WeightGradient


def _values(operand: Weights | Fp8Rows | Fp8Columns) -> Tensor:
    return operand if isinstance(operand, Tensor) else operand.values


def is_quantized(problem: Gemm) -> bool:
    return not isinstance(
        problem.weights if isinstance(problem, GroupedGemm) else problem.x, Tensor
    )


def rows_of(operand: Tensor | Fp8Columns, expert: int, rows: slice) -> Tensor:
    """Of a weight gradient's operand."""
    return operand[rows] if isinstance(operand, Tensor) else operand.rows_of(expert, rows)


def are_aligned(matrices: Iterable[Tensor], size: int) -> bool:
    """Whether all their rows start at multiples of so many bytes."""
    return not any(
        place % size
        for each in matrices
        for place in (each.data_ptr(), *(stride * each.itemsize for stride in each.stride()[:-1]))
    )


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
