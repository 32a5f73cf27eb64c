"""One linear layer per expert, over rows that are grouped by expert, and its gradients.

With L experts, `x` is [rows, inputs], `grad` is [rows, outputs], `weights` is [L, outputs, inputs]
and `bias` is [L, outputs]. All are contiguous and of one dtype. Sums are in f32 and deterministic.
Rows from `offsets[L]` on are surplus: they are neither read nor written.
"""

from torch import Tensor

from ep.gemm import plans
from ep.gemm.cpu import has_cpu_kernels
from ep.gemm.products import Groups, RowProduct, WeightProduct
from ep.gemm.sums import sum_rows

__all__ = [
    "Groups",
    "expert_bias_gradient",
    "expert_input_gradient",
    "expert_linear",
    "expert_weight_gradient",
    "has_cpu_kernels",
]


def expert_linear(
    x: Tensor, weights: Tensor, bias: Tensor | None, groups: Groups, out: Tensor
) -> Tensor:
    plans.run(RowProduct(x, weights, groups, out, bias))
    return out


def expert_input_gradient(grad: Tensor, weights: Tensor, groups: Groups, out: Tensor) -> Tensor:
    return expert_linear(grad, weights.mT, None, groups, out)


def expert_weight_gradient(grad: Tensor, x: Tensor, groups: Groups, out: Tensor) -> Tensor:
    plans.run(WeightProduct(grad, x, groups, out))
    return out


def expert_bias_gradient(grad: Tensor, groups: Groups, out: Tensor) -> Tensor:
    sum_rows(grad, groups, out)
    return out
