"""The experts as one op: dispatch, two GEMMs with the activation between them, and combine.

A token arrives once, and a transfer copies it to its experts' rows while the first GEMM runs. Where
the exchange can overlap, its dispatch and combine only meet the peers, and transfers do the rest.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from ep._base import torch_private
from ep._base.profiling import in_range
from ep._core import Direction, Phase
from ep.exchange import gradients, ops
from ep.exchange.checks import Options
from ep.exchange.exchange import Exchange
from ep.exchange.layer import find_layer
from ep.exchange.op import Op, is_watched, only_wanted
from ep.gemm import ffn
from ep.gemm.activations import Activation
from ep.gemm.quantized import Fp8Rows
from ep.moe import operands
from ep.moe.backward import BackwardPass, Kept, Wanted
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
    stays_fp8 = code != 0 and operands.takes_fp8_rows(up, layer.checks.fp8_dtype, code)
    layout, keeps_rows = "expert" if stays_fp8 else _LAYOUT, keep & _ROWS and up_scales is None
    sent: Any = x, ids, weights, None, layout, 1, static, max_tokens, capacity, code
    with communicator.lock:
        got = (
            communicator.side_stream.join(layer.dispatch, sent) if forked else layer.dispatch(*sent)
        )
        received, scales, row_weights, index, plan, arrivals, tie, host_counts = got
        overlaps, count, arriving, leaving = received is None, tie.shape[1], None, None
        try:
            groups = operands.groups_of(layer, plan, host_counts)
            tables = groups.offsets, arrivals, index
            rows: Tensor | Fp8Rows
            rows = y = layer.rows(count) if overlaps else layer.empty(count, static)
            if overlaps:
                received = layer.rows(arrivals.shape[0]) if keeps_rows else None
                arriving = layer.transfer(Direction.DISPATCH, tables, y, received)
                leaving = layer.transfer(Direction.COMBINE, tables, y, None, row_weights)
            elif stays_fp8:
                rows = Fp8Rows(received, scales)
                index = plan.new_empty(count) if keep else None  # only for the op's sake
            else:
                received = operands.dequantized(received, scales, code, y.dtype)
                arriving = layer.transfer(Direction.EXPAND, tables, y, received)
            projections = weights_operand(up, up_scales), weights_operand(down, down_scales)
            preactivation = in_range("experts", ffn.feed_forward)(
                rows,
                ffn.Network(*projections, _activation(*rest[:4]), up_bias, down_bias),
                groups,
                y,
                transfers=(arriving, leaving),
                keep_preactivation=keep >= _PREACTIVATION,
                engine=engine,
                sms=layer.gemm_sms(tie.shape[0]),
            )
        except Exception as error:
            layer.refuse(Phase.COMBINE_START, error, static, plan)
        route, factors = (plan, arrivals, tie, layout, static), None if overlaps else row_weights
        out, _ = layer.combine(route, y, factors, bias, None, None, overlaps)
    if keep == _NOTHING:
        return out, *(None,) * 8
    kept = index, received if keeps_rows else None, preactivation
    return out, plan, arrivals, tie, host_counts, row_weights, *kept


def _fake_forward(x: Tensor, ids: Tensor, weights: Tensor | None, *rest: Any) -> _Results:
    up, up_scales, keep, layer = rest[2], rest[6], rest[13], find_layer(rest[-1])
    out = x.new_empty(x.shape)
    if keep == _NOTHING:
        return out, *(None,) * 8
    static, max_tokens, capacity = rest[15:18]
    options = Options("expert", 1, static, max_tokens, capacity, 0)
    got = ops.fake_received(layer, x, weights is not None, options)
    count, keeps_rows = got.x.shape[0], keep & _ROWS and up_scales is None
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
            groups, sms = operands.groups_of(layer, plan, host_counts), layer.gemm_sms(len(grad))
            activation = _activation(*rest[:4])
            steps = ffn.Backward(up, down, activation, groups, row_weights, engine, sms)
        except Exception as error:
            layer.refuse(Phase.REDISPATCH, error, static, plan)
        kept = Kept(index, x, code, rows, preactivation, up_bias, down_bias)
        made = BackwardPass(layer, rest[7:-1], steps, kept, wanted)
        of_tokens = made.run(grad)
    for_anchor = tie.new_empty(0) if wanted.tokens else None
    return *of_tokens, for_anchor, made.up, made.down, made.up_bias, made.down_bias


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
