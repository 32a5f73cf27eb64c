"""One projection of a batch's rows as an op, for an activation that no GEMM can fuse."""

from typing import Any

from torch import Tensor

from ep._base import torch_private
from ep._base.profiling import profiled
from ep._core import Phase
from ep.exchange.batch import Batch
from ep.exchange.fp8 import PACKED
from ep.exchange.layer import find_layer
from ep.exchange.op import Op, only_wanted
from ep.gemm import casts, ffn, plans
from ep.gemm.problems import GroupedGemm
from ep.gemm.quantized import Fp8Rows
from ep.moe import operands
from ep.moe.operands import Precision, Projection

_Results = tuple[Tensor | None, ...]
# The exchange takes back the `last` projection's result, and the gradient of the other's input.
_BATCH = (
    "Tensor plan, Tensor? host_counts, bool last, str? engine, bool fp8, bool caches_casts,"
    " str exchange"
)


def first(batch: Batch, up: Projection, engine: str | None, precision: Precision) -> Tensor:
    stays_fp8 = batch.scales is not None and (
        precision.rows == PACKED or operands.takes_fp8_rows(up.weights, batch.x.dtype, batch._fp8)
    )
    rows = (
        (batch.x, batch.scales, batch._stand_in) if stays_fp8 else (batch.dequantize(), None, None)
    )
    result: Tensor = _op(*rows, *up, *_of_batch(batch, False, engine, precision))
    return result


def last(
    batch: Batch, inner: Tensor, down: Projection, engine: str | None, precision: Precision
) -> Tensor:
    result: Tensor = _op(inner, None, None, *down, *_of_batch(batch, True, engine, precision))
    return result


def _of_batch(
    batch: Batch, is_last: bool, engine: str | None, precision: Precision
) -> tuple[Any, ...]:
    route, formats = batch.route, (precision.rows == PACKED, precision.caches_casts)
    return route.plan, route.host_counts, is_last, engine, *formats, route.exchange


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
    plan, host_counts, is_last, engine, is_fp8, caches_casts, exchange = batch
    layer, static = find_layer(exchange), host_counts is None
    try:
        out = (
            layer.empty(len(x), static)
            if is_last
            else _fake_forward(x, None, None, weights, exchange)
        )
        rows: Tensor | Fp8Rows = x.contiguous() if x_scales is None else Fp8Rows(x, x_scales)
        operand = operands.weights_operand(weights, scales)
        groups = operands.groups_of(layer, plan, host_counts)
        if recipe := Precision(PACKED * is_fp8, False, caches_casts).recipe(layer):
            operand = recipe.weights(operand)
            rows = casts.to_rows(rows, groups, recipe.fp8) if isinstance(rows, Tensor) else rows
        plans.run(GroupedGemm(rows, ffn.usable(operand), groups, out, bias), engine)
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
    x_scales: Tensor | None,
    weights: Tensor,
    scales: Tensor | None,
    rows: bool,
    bias: bool,
    *batch: Any,
) -> _Results:
    """The gradients of the weights if `x` is given, and of the rows and the bias if asked for."""
    plan, host_counts, is_last, engine, is_fp8, caches_casts, exchange = batch
    layer, static, for_x, for_weights = find_layer(exchange), host_counts is None, None, None
    try:
        grad, groups = grad.contiguous(), operands.groups_of(layer, plan, host_counts)
        recipe = Precision(PACKED * is_fp8, False, caches_casts).recipe(layer)
        if rows:
            operand = operands.weights_operand(weights, scales)
            for_x = (
                grad.new_empty((len(grad), operand.shape[2]))
                if is_last
                else layer.empty(len(grad), static)
            )
            pair: Any = (
                (grad, ffn.usable(ffn.plain(operand, grad.dtype).mT))
                if recipe is None
                else (casts.to_rows(grad, groups, recipe.fp8), recipe.weights(operand, True))
            )
            plans.run(GroupedGemm(pair[0], pair[1], groups, for_x), engine)
        if x is not None:
            pair = grad, x.contiguous() if x_scales is None else Fp8Rows(x, x_scales)
            if recipe is not None:
                pair = [casts.to_columns(each, groups, recipe.fp8) for each in pair]
            for_weights = ffn.empty_weight_gradient(weights, grad.dtype)
            ffn.weight_gradient(pair[0], pair[1], for_weights, groups, engine)
        return for_x, for_weights, ffn.bias_gradient(grad, groups) if bias else None
    except Exception as error:  # the backward pass of a dispatch is a combine too
        layer.refuse(Phase.COMBINE_START, error, static, plan)


def _fake_backward(
    grad: Tensor, x: Tensor | None, x_scales: Any, weights: Tensor, scales: Any, *rest: Any
) -> _Results:
    rows, bias = rest[:2]
    return (
        grad.new_empty((grad.shape[0], operands.inputs_of(weights))) if rows else None,
        None if x is None else ffn.empty_weight_gradient(weights, grad.dtype),
        grad.new_empty(weights.shape[:2]) if bias else None,
    )


_backward_op = Op(
    "expert_linear_backward(Tensor grad, Tensor? x, Tensor? x_scales, Tensor weights,"
    f" Tensor? scales, bool rows, bool bias, {_BATCH}) -> (Tensor?, Tensor?, Tensor?)",
    _backward,
    _fake_backward,
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.is_tensor, ctx.names = [each is not None for each in inputs[:6]], inputs[8:]
    # Frozen experts need not keep their rows.
    rows = inputs[:2] if ctx.needs_input_grad[3] else (None, None)
    ctx.save_for_backward(*rows, *inputs[3:5], *inputs[6:8])


def _gradients(ctx: Any, grad: Tensor) -> _Results:
    x, x_scales, weights, scales, *tables = ctx.saved_tensors
    now = torch_private.wanted_now(ctx, ctx.is_tensor)
    for_x, for_weights, for_bias = _backward_op(
        grad,
        x if now[3] else None,
        x_scales,
        weights,
        scales,
        now[0] or now[2],
        now[5],
        *tables,
        *ctx.names,
    )
    return only_wanted(ctx, for_x, None, for_x, for_weights, None, for_bias)


_op.set_gradient(_gradients, _save)
_backward_op.set_gradient()
