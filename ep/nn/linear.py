"""The experts' linear layer and its gradients, as ops that autograd and torch.compile can see.

With L experts, `x` is [rows, inputs], `grad` is [rows, outputs], `weights` is [L, outputs, inputs]
and `bias` is [L, outputs]. `offsets` and `host_counts` are those of an expert-layout batch. A
static batch has no `host_counts`; its surplus rows are not read, and hold anything in the results.

An argument ending in `_for` names the exchange that will combine that tensor, which is then placed
where peers can read it.
"""

from typing import Any

import torch
from torch import Tensor

from ep.exchange.op import is_recorded
from ep.exchange.registry import find_link
from ep.gemm import linear as gemm


def linear(*args: Any) -> Tensor:
    """`expert_linear`, without the dispatcher's cost where nothing would record the op."""
    result: Tensor = expert_linear(*args) if is_recorded() else _linear(*args)
    return result


def _linear(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    offsets: Tensor,
    host_counts: Tensor | None,
    result_for: str | None,
    input_gradient_for: str | None,
) -> Tensor:
    return gemm.expert_linear(
        x.contiguous(),
        weights.contiguous(),
        None if bias is None else bias.contiguous(),
        _groups(offsets, host_counts),
        _empty_rows(x, weights.shape[1], result_for),
    )


expert_linear = torch.library.custom_op("ep::expert_linear", _linear, mutates_args=())


@torch.library.custom_op("ep::expert_input_gradient", mutates_args=())
def expert_input_gradient(
    grad: Tensor,
    weights: Tensor,
    offsets: Tensor,
    host_counts: Tensor | None,
    result_for: str | None,
) -> Tensor:
    out = _empty_rows(grad, weights.shape[2], result_for)
    groups = _groups(offsets, host_counts)
    return gemm.expert_input_gradient(grad.contiguous(), weights.contiguous(), groups, out)


@torch.library.custom_op("ep::expert_weight_gradient", mutates_args=())
def expert_weight_gradient(
    grad: Tensor, x: Tensor, offsets: Tensor, host_counts: Tensor | None
) -> Tensor:
    out = _empty_weight_gradient(grad, x, offsets)
    groups = _groups(offsets, host_counts)
    return gemm.expert_weight_gradient(grad.contiguous(), x.contiguous(), groups, out)


@torch.library.custom_op("ep::expert_bias_gradient", mutates_args=())
def expert_bias_gradient(grad: Tensor, offsets: Tensor, host_counts: Tensor | None) -> Tensor:
    out = _empty_bias_gradient(grad, offsets)
    return gemm.expert_bias_gradient(grad.contiguous(), _groups(offsets, host_counts), out)


def _groups(offsets: Tensor, host_counts: Tensor | None) -> gemm.Groups:
    return gemm.Groups(offsets, None if host_counts is None else host_counts.tolist())


def _empty_rows(like: Tensor, columns: int, exchange: str | None) -> Tensor:
    shape = (like.shape[0], columns)
    return like.new_empty(shape) if exchange is None else find_link(exchange).empty(shape)


@expert_linear.register_fake
def _empty_result(x: Tensor, weights: Tensor, *_: Any) -> Tensor:
    return _empty_rows(x, weights.shape[1], None)


@expert_input_gradient.register_fake
def _empty_input_gradient(grad: Tensor, weights: Tensor, *_: Any) -> Tensor:
    return _empty_rows(grad, weights.shape[2], None)


@expert_weight_gradient.register_fake
def _empty_weight_gradient(grad: Tensor, x: Tensor, offsets: Tensor, *_: Any) -> Tensor:
    return grad.new_empty((offsets.shape[0] - 1, grad.shape[1], x.shape[1]))


@expert_bias_gradient.register_fake
def _empty_bias_gradient(grad: Tensor, offsets: Tensor, *_: Any) -> Tensor:
    return grad.new_empty((offsets.shape[0] - 1, grad.shape[1]))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weights, bias, offsets, host_counts, _, ctx.input_gradient_for = inputs
    ctx.trains_bias = bias is not None and bias.requires_grad
    # Frozen experts need not keep their rows.
    ctx.save_for_backward(x if weights.requires_grad else None, weights, offsets, host_counts)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weights, offsets, host_counts = ctx.saved_tensors
    grad = grad.contiguous()
    for_x = for_weights = for_bias = None
    if ctx.needs_input_grad[0]:
        for_x = expert_input_gradient(grad, weights, offsets, host_counts, ctx.input_gradient_for)
    if x is not None:
        for_weights = expert_weight_gradient(grad, x, offsets, host_counts)
    if ctx.trains_bias:
        for_bias = expert_bias_gradient(grad, offsets, host_counts)
    return for_x, for_weights, for_bias, None, None, None, None


expert_linear.register_autograd(_backward, setup_context=_save)
