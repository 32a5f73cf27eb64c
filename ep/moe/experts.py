"""The experts as one op: dispatch, two GEMMs with the activation between them, and combine.

Rows arrive once for each token, and the GEMMs gather them by an index. Where the exchange can
overlap, its dispatch and combine only meet the peers, and the rows move while the GEMMs run.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from ep._base import torch_private
from ep._base.profiling import in_range
from ep._core import Direction, Phase
from ep.exchange import fp8, gradients, ops
from ep.exchange.checks import Options
from ep.exchange.exchange import Exchange
from ep.exchange.layer import find_layer
from ep.exchange.op import Op, is_watched, only_wanted
from ep.gemm import ffn
from ep.gemm.activations import Activation
from ep.gemm.quantized import Fp8Rows
from ep.moe import operands
from ep.moe.backward import BackwardPass, Wanted
from ep.moe.operands import Projection, weights_operand

_Results = tuple[Tensor | None, ...]
_LAYOUT = "indexed"
_NETWORK = "Tensor up, Tensor? up_bias, Tensor down, Tensor? down_bias"
_GEMMS = "str kind, bool interleaved, float alpha, float limit, str? engine"
_activation = functools.lru_cache(Activation)
# What the op keeps for the backward pass, which makes the other of the two again.
_NOTHING, _ROWS, _PREACTIVATION, _BOTH = range(4)


def run(
    exchange: Exchange,
    inputs: tuple[Tensor, Tensor, Tensor | None, Tensor | None],
    up: Projection,
    down: Projection,
    activation: Activation,
    engine: str | None,
    options: Options,
    forked: bool,
    recompute_dispatch: bool,
) -> Tensor:
    """`inputs` are the tokens, their ids and weights, and a bias for the sums.

    If `forked`, the dispatch runs on the side stream, beside what the current one has been given.
    """
    keep, anchor = _NOTHING, None
    if torch.is_grad_enabled():
        keep, anchor = _PREACTIVATION if recompute_dispatch else _BOTH, exchange._anchor(inputs[0])
        # Selective checkpointing saves all results of a communication op, or none.
        if up.scales is not None or (is_watched() and torch_private.is_checkpointing_selectively()):
            keep = _ROWS
    network = up.weights, up.bias, down.weights, down.bias, up.scales, down.scales
    gemms = activation.kind, activation.interleaved, activation.alpha, activation.limit, engine
    sizes = (
        options.static,
        options.max_tokens,
        options.capacity,
        operands.scales_by_row(options.fp8),
    )
    how = *gemms, keep, forked, *sizes, exchange._name
    out: Tensor = forward(*inputs, anchor, *network, *how)[0]
    return out


def _forward(
    x: Tensor,
    ids: Tensor,
    weights: Tensor | None,
    bias: Tensor | None,
    anchor: Tensor | None,
    up: Tensor,
    up_bias: Tensor | None,
    down: Tensor,
    down_bias: Tensor | None,
    up_scales: Tensor | None,
    down_scales: Tensor | None,
    *rest: Any,
) -> _Results:
    engine, keep, forked, static, max_tokens, capacity, code, exchange = rest[4:]
    layer = find_layer(exchange)
    communicator = layer.communicator
    sent: Any = x, ids, weights, None, _LAYOUT, 1, static, max_tokens, capacity, code
    with communicator.lock:
        got = (
            communicator.side_stream.join(layer.dispatch, sent) if forked else layer.dispatch(*sent)
        )
        rows, scales, row_weights, index, plan, arrivals, tie, host_counts = got
        overlaps, arriving, leaving = rows is None, None, None
        try:
            groups = operands.groups_of(layer, plan, host_counts)
            if overlaps:
                tables = groups.offsets, arrivals, index
                arriving = layer.transfer(Direction.DISPATCH, tables, None)
                leaving = layer.transfer(Direction.COMBINE, tables, row_weights)
                rows, y = arriving.rows, leaving.rows
            else:
                y = layer.empty(index.shape[0], static)
            if code and operands.takes_fp8_rows(up, rows, code):
                rows = Fp8Rows(rows, scales)
            elif code:
                rows = fp8.dequantize(rows, scales, fp8.format_of(code).block, y.dtype)
            projections = weights_operand(up, up_scales), weights_operand(down, down_scales)
            preactivation = in_range("experts", ffn.feed_forward)(
                rows,
                ffn.Network(*projections, _activation(*rest[:4]), up_bias, down_bias),
                groups,
                y,
                index=index,
                transfers=(arriving, leaving),
                keep_preactivation=keep >= _PREACTIVATION,
                engine=engine,
                sms=communicator.gemm_sms,
            )
        except Exception as error:
            layer.refuse(Phase.COMBINE_START, error, static, plan)
        route, factors = (plan, arrivals, tie, _LAYOUT, static), None if overlaps else row_weights
        out, _ = layer.combine(route, y, factors, bias, None, None, overlaps)
    if keep == _NOTHING:
        return out, *(None,) * 8
    rows = rows if keep != _PREACTIVATION and up_scales is None else None
    return out, plan, arrivals, tie, host_counts, row_weights, index, rows, preactivation


def _fake_forward(x: Tensor, ids: Tensor, weights: Tensor | None, *rest: Any) -> _Results:
    up, up_scales, keep, layer = rest[2], rest[6], rest[13], find_layer(rest[-1])
    out = x.new_empty(x.shape)
    if keep == _NOTHING:
        return out, *(None,) * 8
    got = ops.fake_received(layer, x, weights is not None, Options("expert", 1, *rest[15:18], 0))
    count, keeps_rows = got.x.shape[0], keep != _PREACTIVATION and up_scales is None
    return (
        *(out, got.plan, got.arrivals, got.tie, got.host_counts, got.weights),
        x.new_empty(count, dtype=torch.int32),
        x.new_empty((got.arrivals.shape[0], x.shape[1])) if keeps_rows else None,
        x.new_empty((count, up.shape[1])) if keep >= _PREACTIVATION else None,
    )


forward = Op(
    f"experts(Tensor x, Tensor ids, Tensor? weights, Tensor? bias, Tensor? anchor, {_NETWORK},"
    f" Tensor? up_scales, Tensor? down_scales, {_GEMMS}, int keep, bool forked, bool static,"
    f" SymInt? max_tokens, SymInt? capacity, int fp8, str exchange) -> (Tensor{', Tensor?' * 8})",
    _forward,
    _fake_forward,
    collective=True,
)


def _backward(
    grad: Tensor,
    host_counts: Tensor | None,
    row_weights: Tensor | None,
    index: Tensor,
    x: Tensor | None,
    rows: Tensor | None,
    preactivation: Tensor | None,
    up: Tensor,
    up_bias: Tensor | None,
    down: Tensor,
    down_bias: Tensor | None,
    *rest: Any,
) -> _Results:
    """The gradients of the tokens, their weights and the anchor; then the parameters'."""
    engine, code, wanted, plan, _, tie, _, static, exchange = rest[4:]
    layer, wanted = find_layer(exchange), Wanted(*wanted)
    with layer.communicator.lock:
        try:
            operands.require_trainable(up, grad)
            groups, sms = operands.groups_of(layer, plan, host_counts), layer.communicator.gemm_sms
            activation = _activation(*rest[:4])
            steps = ffn.Backward(up, down, activation, groups, index, row_weights, engine, sms)
            if preactivation is None:
                assert rows is not None
                preactivation = steps.recompute(rows, up_bias)
        except Exception as error:
            layer.refuse(Phase.REDISPATCH, error, static, plan)
        schedule = BackwardPass(layer, rest[7:-1], steps, wanted)
        of_tokens, of_network = schedule.run(grad, preactivation, down_bias, rows, x, code)
    return *of_tokens, tie.new_empty(0) if wanted.tokens else None, *of_network


def _fake_backward(
    grad: Tensor, host_counts: Any, row_weights: Tensor | None, *rest: Any
) -> _Results:
    up, down, (for_tokens, *wanted), tie = rest[4], rest[6], rest[14], rest[17]
    slots = grad.shape[0], find_layer(rest[-1]).settings.top_k
    made = (
        grad.new_empty(grad.shape),
        None if row_weights is None else row_weights.new_empty(slots),
        tie.new_empty(0),
        *(ffn.empty_weight_gradient(weights) for weights in (up, down)),
        *(grad.new_empty(weights.shape[:2]) for weights in (up, down)),
    )
    return tuple(
        each if kept else None for each, kept in zip(made, [for_tokens] * 3 + wanted, strict=True)
    )


backward = Op(
    "experts_backward(Tensor grad, Tensor? host_counts, Tensor? row_weights, Tensor index,"
    f" Tensor? x, Tensor? rows, Tensor? preactivation, {_NETWORK}, {_GEMMS}, int fp8,"
    f" bool[] wanted, {ops.ROUTE}) -> (Tensor?{', Tensor?' * 6})",
    _backward,
    _fake_backward,
    collective=True,
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: _Results) -> None:
    _, plan, arrivals, tie, host_counts, row_weights, index, rows, preactivation = output
    keep, _, static, _, _, code, exchange = inputs[16:]
    ctx.is_tensor, ctx.gemms = [each is not None for each in inputs[:9]], (*inputs[11:16], code)
    ctx.mark_non_differentiable(*[kept for kept in output[1:] if kept is not None])
    x = inputs[0] if keep == _PREACTIVATION else None
    # Frozen experts need not keep their rows.
    rows = rows if ctx.needs_input_grad[5] or preactivation is None else None
    kept = host_counts, row_weights, index, x, rows, preactivation, *inputs[5:9]
    gradients.save_route(ctx, (plan, arrivals, tie, _LAYOUT, static, exchange), *kept)


def _gradients(ctx: Any, grad: Tensor | None, *_: Any) -> _Results:
    route, kept = gradients.saved_route(ctx)
    grad = gradients.gradient_of_sums(ctx, grad, route[2])
    # A zero-bubble schedule makes one pass for the tokens, and later one for the experts.
    now = torch_private.wanted_now(ctx, ctx.is_tensor)
    wanted = [now[0] or now[2] or now[4], now[5], now[7], now[6], now[8]]
    if not any(wanted):
        return only_wanted(ctx, None, None, None, grad)
    x, weights, anchor, up, down, up_bias, down_bias = backward(
        grad, *kept, *ctx.gemms, wanted, *route
    )
    return only_wanted(ctx, x, None, weights, grad, anchor, up, up_bias, down, down_bias)


forward.set_gradient(_gradients, _save, results=1)
backward.set_gradient()
