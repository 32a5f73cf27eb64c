"""The experts' feed-forward network and its gradients, as GEMMs. There is no autograd here.

With L experts, hidden size H and intermediate size I, the up projection has weights [L, 2I, H], or
[L, I, H] if the activation has no gate, and the down projection [L, H, I]. Weights may be
transposed views. Surplus rows are as in `ep.gemm.problems`.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ep._core import empty_rows
from ep.gemm import plans
from ep.gemm.activations import Activation
from ep.gemm.problems import GroupedGemm, Groups, WeightGradient, Weights
from ep.gemm.quantized import Fp8Rows
from ep.gemm.unfused import sum_rows


class Network(NamedTuple):
    up: Weights
    down: Weights
    activation: Activation
    up_bias: Tensor | None = None
    down_bias: Tensor | None = None


class Wanted(NamedTuple):
    """Which parameters need a gradient."""

    up: bool
    down: bool
    up_bias: bool
    down_bias: bool


def feed_forward(
    x: Tensor | Fp8Rows,
    network: Network,
    groups: Groups,
    out: Tensor,
    *,
    keep_preactivation: bool = False,
    engine: str | None = None,
) -> tuple[Tensor | None, Tensor]:
    """Fills `out`. Gives the preactivation, if it is kept, and the activation's result."""
    up, down, activation, up_bias, down_bias = network
    inner = empty_rows(out, down.shape[2])
    kept = empty_rows(out, up.shape[1]) if keep_preactivation else None
    plans.run(GroupedGemm(x, usable(up), groups, inner, up_bias, activation, kept), engine)
    plans.run(GroupedGemm(inner, usable(down), groups, out, down_bias), engine)
    return kept, inner


def feed_forward_gradients(
    grad: Tensor,
    x: Tensor | None,
    preactivation: Tensor | None,
    inner: Tensor | None,
    network: Network,
    groups: Groups,
    for_x: Tensor | None,
    wanted: Wanted,
    *,
    engine: str | None = None,
) -> tuple[Tensor | None, ...]:
    """Fills `for_x`, if it is given, and gives the parameters' gradients in `wanted`'s order.

    Only the up projection's weights need `x`, and only the down projection's need `inner`. The
    preactivation is needed unless all that is wanted belongs to the down projection.
    """
    up, down, activation, *_ = network
    assert isinstance(up, Tensor) and isinstance(down, Tensor)
    for_up = for_down = for_up_bias = for_down_bias = None
    if wanted.down:
        assert inner is not None
        for_down = weight_gradient(grad, inner, down, groups, engine)
    if wanted.down_bias:
        for_down_bias = bias_gradient(grad, groups)
    if for_x is not None or wanted.up or wanted.up_bias:
        assert preactivation is not None
        before = empty_rows(preactivation, preactivation.shape[1])
        weights = usable(down.mT)
        plans.run(
            GroupedGemm(grad, weights, groups, before, None, activation, preactivation, True),
            engine,
        )
        if wanted.up:
            assert x is not None
            for_up = weight_gradient(before, x, up, groups, engine)
        if wanted.up_bias:
            for_up_bias = bias_gradient(before, groups)
        if for_x is not None:
            plans.run(GroupedGemm(before, usable(up.mT), groups, for_x), engine)
    return for_up, for_down, for_up_bias, for_down_bias


def usable(weights: Weights) -> Weights:
    """The weights themselves, unless they lie in a way that no GEMM takes."""
    if not isinstance(weights, Tensor):
        return weights
    (_, outputs, inputs), (_, by_output, by_input) = weights.shape, weights.stride()
    if by_output >= inputs if by_input == 1 else by_output == 1 and by_input >= outputs:
        return weights
    return weights.clone(memory_format=torch.contiguous_format)


def empty_weight_gradient(weights: Tensor) -> Tensor:
    """It lies as the weights do, so that autograd need not copy it."""
    if weights.stride(2) != 1 and weights.stride(1) == 1:
        return empty_weight_gradient(weights.mT).mT
    return torch.empty_like(weights, memory_format=torch.contiguous_format)


def weight_gradient(
    grad: Tensor, x: Tensor, weights: Tensor, groups: Groups, engine: str | None
) -> Tensor:
    out = empty_weight_gradient(weights)
    if out.stride(2) == 1:
        plans.run(WeightGradient(grad, x, groups, out), engine)
    else:
        plans.run(WeightGradient(x, grad, groups, out.mT), engine)
    return out


def bias_gradient(grad: Tensor, groups: Groups) -> Tensor:
    out = grad.new_empty((groups.offsets.shape[0] - 1, grad.shape[1]))
    sum_rows(grad, groups, out)
    return out
