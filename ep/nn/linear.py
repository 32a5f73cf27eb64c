"""One projection of the experts as an op, for an activation that no product can fuse."""

from typing import Any

import torch
from torch import Tensor

from ep._base import torch_private
from ep._base.profiling import profiled
from ep.gemm import ffn, plans
from ep.gemm.problems import GroupedGemm
from ep.nn import operands
from ep.nn.operands import ROWS, SITE, Projection, Rows, Site, rows_operand, weights_operand

_Results = tuple[Tensor | None, ...]


def linear(rows: Rows, projection: Projection, site: Site, *, last: bool) -> Tensor:
    """The exchange takes back the `last` projection's result, and the other's input gradient."""
    result: Tensor = forward_op(*rows, *projection, last, *site)
    return result


@profiled("experts")
def _forward(
    x: Tensor,
    x_scales: Tensor | None,
    stand_in: Tensor | None,
    weights: Tensor,
    scales: Tensor | None,
    bias: Tensor | None,
    last: bool,
    *rest: Any,
) -> Tensor:
    site, shape = Site(*rest), (x.shape[0], weights.shape[1])
    out = site.empty_for_combine(shape) if last else site.empty(*shape)
    operand = ffn.usable(weights_operand(weights, scales))
    plans.run(
        GroupedGemm(rows_operand(x, x_scales), operand, site.groups(), out, bias), site.engine
    )
    return out


def _fake_forward(*inputs: Any) -> Tensor:
    x, weights = inputs[0], inputs[3]
    return Site(*inputs[7:]).empty(x.shape[0], weights.shape[1])


forward_op = operands.define(
    f"expert_linear({ROWS}, Tensor weights, Tensor? scales, Tensor? bias, bool last, {SITE})"
    " -> Tensor",
    _forward,
    _fake_forward,
)


@profiled("experts.backward")
def _backward(
    grad: Tensor, x: Tensor | None, weights: Tensor, rows: bool, bias: bool, last: bool, *rest: Any
) -> _Results:
    """The gradients of the weights if `x` is given, and of the rows and the bias if asked for."""
    operands.require_trainable(quantized=weights.dtype is not grad.dtype)
    site, shape, grad = Site(*rest), (grad.shape[0], _inputs(weights)), grad.contiguous()
    groups, engine = site.groups(), site.engine
    for_x = None
    if rows:
        for_x = site.empty(*shape) if last else site.empty_for_combine(shape)
        plans.run(GroupedGemm(grad, ffn.usable(weights.mT), groups, for_x), engine)
    return (
        for_x,
        None if x is None else ffn.weight_gradient(grad, x.contiguous(), weights, groups, engine),
        ffn.bias_gradient(grad, groups) if bias else None,
    )


def _fake_backward(
    grad: Tensor, x: Tensor | None, weights: Tensor, rows: bool, bias: bool, *_: Any
) -> _Results:
    return (
        grad.new_empty((grad.shape[0], _inputs(weights))) if rows else None,
        None if x is None else ffn.empty_weight_gradient(weights),
        grad.new_empty(weights.shape[:2]) if bias else None,
    )


def _inputs(weights: Tensor) -> int:
    return weights.shape[2] * (8 if weights.dtype is torch.int32 else 1)  # int4's are packed


backward_op = operands.define(
    "expert_linear_backward(Tensor grad, Tensor? x, Tensor weights, bool rows, bool bias,"
    f" bool last, {SITE}) -> (Tensor?, Tensor?, Tensor?)",
    _backward,
    _fake_backward,
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weights, last, site = inputs[0], inputs[3], inputs[6], Site(*inputs[7:])
    ctx.last, ctx.names = last, site[3:]
    ctx.is_tensor = [isinstance(each, Tensor) for each in inputs[:6]]
    # Frozen experts need not keep their rows.
    ctx.save_for_backward(x if ctx.needs_input_grad[3] else None, weights, *site[:3])


def _gradients(ctx: Any, grad: Tensor) -> _Results:
    (x, *saved), now = ctx.saved_tensors, torch_private.wanted_now(ctx, ctx.is_tensor)
    options = now[0] or now[2], now[5], ctx.last
    for_x, weights, bias = backward_op(
        grad, x if now[3] else None, saved[0], *options, *saved[1:], *ctx.names
    )
    return operands.only_wanted(ctx, for_x, None, for_x, weights, None, bias)


forward_op.set_gradient(_gradients, _save)
backward_op.set_gradient(operands.no_second_derivative)
