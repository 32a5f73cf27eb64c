"""One projection of a batch's rows as an op, for an activation that no GEMM can fuse."""

from typing import Any

from torch import Tensor

from ep._base import torch_private
from ep._base.profiling import profiled
from ep._core import Phase
from ep.exchange.batch import Batch
from ep.exchange.layer import find_layer
from ep.exchange.op import Op, only_wanted
from ep.gemm import ffn, plans
from ep.gemm.problems import GroupedGemm
from ep.gemm.quantized import Fp8Rows
from ep.moe import operands
from ep.moe.operands import Projection

_Results = tuple[Tensor | None, ...]
# The exchange takes back the `last` projection's result, and the gradient of the other's input.
_BATCH = "Tensor plan, Tensor? host_counts, bool last, str? engine, str exchange"


def first(batch: Batch, up: Projection, engine: str | None) -> Tensor:
    route = batch.route
    stays_fp8 = batch.scales is not None and operands.takes_fp8_rows(
        up.weights, batch.x.dtype, batch._fp8
    )
    rows = (
        (batch.x, batch.scales, batch._stand_in) if stays_fp8 else (batch.dequantize(), None, None)
    )
    result: Tensor = _op(*rows, *up, route.plan, route.host_counts, False, engine, route.exchange)
    return result


def last(batch: Batch, inner: Tensor, down: Projection, engine: str | None) -> Tensor:
    route = batch.route
    result: Tensor = _op(
        inner, None, None, *down, route.plan, route.host_counts, True, engine, route.exchange
    )
    return result


@profiled("experts")
def _forward(
    x: Tensor,
    x_scales: Tensor | None,
    stand_in: Tensor | None,
    weights: Tensor,
    scales: Tensor | None,
    bias: Tensor | None,
    *batch: Any,
) -> Tensor:
    plan, host_counts, is_last, engine, exchange = batch
    layer, static = find_layer(exchange), host_counts is None
    try:
        out = (
            layer.empty(len(x), static)
            if is_last
            else _fake_forward(x, None, None, weights, exchange)
        )
        rows = x.contiguous() if x_scales is None else Fp8Rows(x, x_scales)
        operand = ffn.usable(operands.weights_operand(weights, scales))
        plans.run(
            GroupedGemm(rows, operand, operands.groups_of(layer, plan, host_counts), out, bias),
            engine,
        )
    except Exception as error:  # from within the op, so that compiled code tells the peers too
        layer.refuse(Phase.COMBINE_START, error, static, plan)
    return out


def _fake_forward(x: Tensor, x_scales: Any, stand_in: Any, weights: Tensor, *rest: Any) -> Tensor:
    return x.new_empty((x.shape[0], weights.shape[1]), dtype=find_layer(rest[-1]).settings.dtype)


_op = Op(
    "expert_linear(Tensor x, Tensor? x_scales, Tensor? stand_in, Tensor weights, Tensor? scales,"
    f" Tensor? bias, {_BATCH}) -> Tensor",
    _forward,
    _fake_forward,
)


@profiled("experts.backward")
def _backward(
    grad: Tensor,
    x: Tensor | None,
    weights: Tensor,
    scales: Tensor | None,
    rows: bool,
    bias: bool,
    *batch: Any,
) -> _Results:
    """The gradients of the weights if `x` is given, and of the rows and the bias if asked for."""
    plan, host_counts, is_last, engine, exchange = batch
    layer, static, for_x = find_layer(exchange), host_counts is None, None
    try:
        grad, groups = grad.contiguous(), operands.groups_of(layer, plan, host_counts)
        if rows:
            weights = ffn.plain(operands.weights_operand(weights, scales), grad.dtype)
            for_x = (
                grad.new_empty((len(grad), weights.shape[2]))
                if is_last
                else layer.empty(len(grad), static)
            )
            plans.run(GroupedGemm(grad, ffn.usable(weights.mT), groups, for_x), engine)
        return (
            for_x,
            None
            if x is None
            else ffn.weight_gradient(grad, x.contiguous(), weights, groups, engine),
            ffn.bias_gradient(grad, groups) if bias else None,
        )
    except Exception as error:  # the backward pass of a dispatch is a combine too
        layer.refuse(Phase.COMBINE_START, error, static, plan)


def _fake_backward(
    grad: Tensor, x: Tensor | None, weights: Tensor, scales: Any, rows: bool, bias: bool, *_: Any
) -> _Results:
    return (
        grad.new_empty((grad.shape[0], operands.inputs_of(weights))) if rows else None,
        None if x is None else ffn.empty_weight_gradient(weights),
        grad.new_empty(weights.shape[:2]) if bias else None,
    )


_backward_op = Op(
    "expert_linear_backward(Tensor grad, Tensor? x, Tensor weights, Tensor? scales, bool rows,"
    f" bool bias, {_BATCH}) -> (Tensor?, Tensor?, Tensor?)",
    _backward,
    _fake_backward,
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.is_tensor, ctx.names = [each is not None for each in inputs[:6]], inputs[8:]
    # Frozen experts need not keep their rows.
    ctx.save_for_backward(
        inputs[0] if ctx.needs_input_grad[3] else None, *inputs[3:5], *inputs[6:8]
    )


def _gradients(ctx: Any, grad: Tensor) -> _Results:
    x, weights, scales, *tables = ctx.saved_tensors
    now = torch_private.wanted_now(ctx, ctx.is_tensor)
    for_x, for_weights, for_bias = _backward_op(
        grad, x if now[3] else None, weights, scales, now[0] or now[2], now[5], *tables, *ctx.names
    )
    return only_wanted(ctx, for_x, None, for_x, for_weights, None, for_bias)


_op.set_gradient(_gradients, _save)
_backward_op.set_gradient()
