"""The experts' whole network, with a fused activation, as an op for autograd and torch.compile."""

import functools
from typing import Any

import torch
from torch import Tensor

from ep._base import torch_private
from ep._base.profiling import profiled
from ep.gemm import ffn
from ep.gemm.activations import Activation
from ep.nn import operands
from ep.nn.operands import ROWS, SITE, Projection, Rows, Site, rows_operand, weights_operand

_Results = tuple[Tensor | None, ...]
_ACTIVATION = "str kind, bool interleaved, float alpha, float limit"
_PARAMETERS = (3, 6, 5, 8)  # their places among the inputs, in `ffn.Wanted`'s order
_activation = functools.lru_cache(Activation)


def feed_forward(
    rows: Rows, up: Projection, down: Projection, activation: Activation, site: Site
) -> Tensor:
    keep = torch.is_grad_enabled() and up.scales is None
    form = activation.kind, activation.interleaved, activation.alpha, activation.limit
    y: Tensor = forward_op(*rows, *up, *down, keep, *form, *site)[0]
    return y


@profiled("experts")
def _forward(
    x: Tensor,
    x_scales: Tensor | None,
    stand_in: Tensor | None,
    up: Tensor,
    up_scales: Tensor | None,
    up_bias: Tensor | None,
    down: Tensor,
    down_scales: Tensor | None,
    down_bias: Tensor | None,
    keep: bool,
    *rest: Any,
) -> _Results:
    """With `keep`, the preactivation and the activation's result follow the rows."""
    activation, site = _activation(*rest[:4]), Site(*rest[4:])
    weights = weights_operand(up, up_scales), weights_operand(down, down_scales)
    y = site.empty_for_combine((x.shape[0], x.shape[1]))
    preactivation, inner = ffn.feed_forward(
        rows_operand(x, x_scales),
        ffn.Network(*weights, activation, up_bias, down_bias),
        site.groups(),
        y,
        keep_preactivation=keep,
        engine=site.engine,
    )
    return y, preactivation, inner if keep else None


def _fake_forward(*inputs: Any) -> _Results:
    x, up, down, keep, site = inputs[0], inputs[3], inputs[6], inputs[9], Site(*inputs[14:])
    y = site.empty(*x.shape)
    if not keep:
        return y, None, None
    return y, site.empty(x.shape[0], up.shape[1]), site.empty(x.shape[0], down.shape[2])


forward_op = operands.define(
    f"feed_forward({ROWS}, Tensor up, Tensor? up_scales, Tensor? up_bias, Tensor down,"
    f" Tensor? down_scales, Tensor? down_bias, bool keep, {_ACTIVATION}, {SITE})"
    " -> (Tensor, Tensor?, Tensor?)",
    _forward,
    _fake_forward,
)


@profiled("experts.backward")
def _backward(
    grad: Tensor,
    x: Tensor | None,
    preactivation: Tensor | None,
    inner: Tensor | None,
    up: Tensor,
    down: Tensor,
    wanted: list[bool],
    *rest: Any,
) -> _Results:
    """The gradients that are `wanted`: that of the rows, and then in `ffn.Wanted`'s order."""
    activation, site = _activation(*rest[:4]), Site(*rest[4:])
    operands.require_trainable(quantized=up.dtype is not grad.dtype)
    for_x = site.empty_for_combine((grad.shape[0], grad.shape[1])) if wanted[0] else None
    return for_x, *ffn.feed_forward_gradients(
        grad.contiguous(),
        None if x is None else x.contiguous(),
        preactivation,
        inner,
        ffn.Network(up, down, activation),
        site.groups(),
        for_x,
        ffn.Wanted(*wanted[1:]),
        engine=site.engine,
    )


def _fake_backward(grad: Tensor, *inputs: Any) -> _Results:
    up, down, wanted = inputs[3:6]
    gradients = (
        grad.new_empty(grad.shape),
        *(ffn.empty_weight_gradient(weights) for weights in (up, down)),
        *(grad.new_empty(weights.shape[:2]) for weights in (up, down)),
    )
    return tuple(
        value if is_wanted else None for value, is_wanted in zip(gradients, wanted, strict=True)
    )


backward_op = operands.define(
    "feed_forward_backward(Tensor grad, Tensor? x, Tensor? preactivation, Tensor? inner, Tensor up,"
    f" Tensor down, bool[] wanted, {_ACTIVATION}, {SITE})"
    " -> (Tensor?, Tensor?, Tensor?, Tensor?, Tensor?)",
    _backward,
    _fake_backward,
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: _Results) -> None:
    x, _, _, up, _, _, down, *_ = inputs
    site, (_, preactivation, inner) = Site(*inputs[14:]), output
    wanted = ffn.Wanted(*(ctx.needs_input_grad[place] for place in _PARAMETERS))
    ctx.is_tensor = [isinstance(each, Tensor) for each in inputs[:9]]
    ctx.form, ctx.names = inputs[10:14], site[3:]
    ctx.mark_non_differentiable(*(kept for kept in output[1:] if kept is not None))
    ctx.set_materialize_grads(False)
    # Frozen experts need not keep their rows.
    rows = x if wanted.up else None, preactivation, inner if wanted.down else None
    ctx.save_for_backward(*rows, up, down, *site[:3])


def _gradients(ctx: Any, grad: Tensor | None, *_: Any) -> _Results:
    saved = ctx.saved_tensors
    if grad is None:
        return (None,) * len(ctx.needs_input_grad)
    # A zero-bubble schedule makes one pass for the rows, and later one for the weights.
    now = torch_private.wanted_now(ctx, ctx.is_tensor)
    wanted = [now[0] or now[2], *(now[place] for place in _PARAMETERS)]
    for_x, up, down, up_bias, down_bias = backward_op(
        grad, *saved[:5], wanted, *ctx.form, *saved[5:], *ctx.names
    )
    return operands.only_wanted(ctx, for_x, None, for_x, up, None, up_bias, down, None, down_bias)


forward_op.set_gradient(_gradients, _save)
backward_op.set_gradient(operands.no_second_derivative)
