"""The experts as one op: dispatch, two GEMMs with the activation between them, and combine."""

import functools
from typing import Any

import torch
from torch import Tensor

from ep._base import torch_private
from ep._base.profiling import in_range
from ep._core import Phase
from ep.exchange import fp8, gradients, ops
from ep.exchange.checks import Options
from ep.exchange.exchange import Exchange
from ep.exchange.layer import find_layer
from ep.exchange.op import Op, is_watched, only_wanted
from ep.gemm import ffn
from ep.gemm.activations import Activation
from ep.gemm.quantized import Fp8Rows
from ep.moe import operands
from ep.moe.operands import Projection, weights_operand

_Results = tuple[Tensor | None, ...]
_NETWORK = "Tensor up, Tensor? up_bias, Tensor down, Tensor? down_bias"
_GEMMS = "str kind, bool interleaved, float alpha, float limit, str? engine"
_activation = functools.lru_cache(Activation)
# What the op keeps for the backward pass. With the received rows alone, that runs the GEMMs again.
_NOTHING, _ROWS, _ALL = range(3)


def run(
    exchange: Exchange,
    inputs: tuple[Tensor, Tensor, Tensor | None, Tensor | None],
    up: Projection,
    down: Projection,
    activation: Activation,
    engine: str | None,
    options: Options,
    forked: bool,
) -> Tensor:
    """`inputs` are the tokens, their ids and weights, and a bias for the sums.

    If `forked`, the dispatch runs on the side stream, beside what the current one has been given.
    """
    keep, anchor = _NOTHING, None
    if torch.is_grad_enabled():
        # Selective checkpointing saves all results of a communication op, or none.
        recomputes = is_watched() and torch_private.is_checkpointing_selectively()
        keep = _ROWS if recomputes or up.scales is not None else _ALL
        anchor = exchange._anchor(inputs[0])
    network = up.weights, up.bias, down.weights, down.bias, up.scales, down.scales
    gemms = activation.kind, activation.interleaved, activation.alpha, activation.limit, engine
    out: Tensor = forward(
        *inputs, anchor, *network, *gemms, keep, forked, *options, exchange._name
    )[0]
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
    engine, keep, forked, layout, _, static, _, _, code, exchange = rest[4:]
    layer = find_layer(exchange)
    sent: Any = x, ids, weights, None, *rest[7:-1]
    got = (
        layer.communicator.side_stream.join(layer.dispatch, sent)
        if forked
        else layer.dispatch(*sent)
    )
    rows, scales, row_weights, _, plan, arrivals, tie, host_counts = got
    try:
        if code and operands.takes_fp8_rows(up, rows, code):
            rows = Fp8Rows(rows, scales)
        elif code:
            rows = fp8.dequantize(rows, scales, fp8.format_of(code).block, layer.settings.dtype)
        projections = weights_operand(up, up_scales), weights_operand(down, down_scales)
        network = ffn.Network(*projections, _activation(*rest[:4]), up_bias, down_bias)
        y, groups = layer.empty(rows.shape[0], static), operands.groups_of(layer, plan, host_counts)
        preactivation, inner = in_range("experts", ffn.feed_forward)(
            rows, network, groups, y, keep_preactivation=keep == _ALL, engine=engine
        )
    except Exception as error:
        layer.refuse(Phase.COMBINE_START, error, static, plan)
    out, _ = layer.combine((plan, arrivals, tie, layout, static), y, row_weights, bias)
    if keep == _NOTHING:
        return out, *(None,) * 9
    computed = (
        (preactivation, inner, y if weights is not None else None) if keep == _ALL else (None,) * 3
    )
    return (
        out,
        plan,
        arrivals,
        tie,
        host_counts,
        row_weights,
        rows if up_scales is None else None,
        *computed,
    )


def _fake_forward(x: Tensor, ids: Tensor, weights: Tensor | None, *rest: Any) -> _Results:
    up, down, up_scales, keep, layer = rest[2], rest[4], rest[6], rest[13], find_layer(rest[-1])
    out = x.new_empty(x.shape)
    if keep == _NOTHING:
        return out, *(None,) * 9
    got = ops.fake_received(layer, x, weights is not None, Options(*rest[15:-1])._replace(fp8=0))
    route = got.plan, got.arrivals, got.tie, got.host_counts
    computed: _Results = (None,) * 3
    if keep == _ALL:
        preactivation, inner, y = (
            x.new_empty((got.x.shape[0], n)) for n in (up.shape[1], down.shape[2], x.shape[1])
        )
        computed = preactivation, inner, y if weights is not None else None
    return out, *route, got.weights, got.x if up_scales is None else None, *computed


forward = Op(
    f"experts(Tensor x, Tensor ids, Tensor? weights, Tensor? bias, Tensor? anchor, {_NETWORK},"
    f" Tensor? up_scales, Tensor? down_scales, {_GEMMS}, int keep, bool forked, str layout,"
    " int align, bool static, SymInt? max_tokens, SymInt? capacity, int fp8, str exchange)"
    f" -> (Tensor{', Tensor?' * 9})",
    _forward,
    _fake_forward,
    collective=True,
)


def _backward(
    grad: Tensor,
    host_counts: Tensor | None,
    row_weights: Tensor | None,
    rows: Any,
    preactivation: Tensor | None,
    inner: Tensor | None,
    y: Tensor | None,
    up: Tensor,
    up_bias: Tensor | None,
    down: Tensor,
    down_bias: Tensor | None,
    *rest: Any,
) -> _Results:
    """The gradients of the tokens, their weights and the anchor; then in `ffn.Wanted`'s order."""
    engine, sends_back, wanted, plan, _, tie, _, static, exchange = rest[4:]
    layer, route = find_layer(exchange), rest[7:-1]
    network = ffn.Network(up, down, _activation(*rest[:4]), up_bias, down_bias)
    try:
        operands.require_trainable(up, grad)
        groups = operands.groups_of(layer, plan, host_counts)
        if preactivation is None:
            y = rows.new_empty(rows.shape)
            preactivation, inner = ffn.feed_forward(
                rows, network, groups, y, keep_preactivation=True, engine=engine
            )
    except Exception as error:
        layer.refuse(Phase.REDISPATCH, error, static, plan)
    partners = y if sends_back and row_weights is not None else None
    for_y, _, dots = in_range("combine.backward", layer.redispatch)(
        route, grad, None, 0, row_weights, partners
    )
    try:
        for_rows = layer.empty(for_y.shape[0], static) if sends_back else None
        of_network = in_range("experts.backward", ffn.feed_forward_gradients)(
            for_y,
            rows,
            preactivation,
            inner,
            network,
            groups,
            for_rows,
            ffn.Wanted(*wanted),
            engine=engine,
        )
    except Exception as error:
        if not sends_back:
            raise
        layer.refuse(Phase.COMBINE_START, error, static, plan)
    if not sends_back:
        return None, None, None, *of_network
    of_tokens = in_range("dispatch.backward", layer.combine)(route, for_rows, values=dots)
    return *of_tokens, tie.new_empty(0), *of_network


def _fake_backward(
    grad: Tensor, host_counts: Any, row_weights: Tensor | None, *rest: Any
) -> _Results:
    up, down, sends_back, wanted, tie = rest[4], rest[6], rest[13], rest[14], rest[17]
    slots = grad.shape[0], find_layer(rest[-1]).settings.top_k
    made = (
        grad.new_empty(grad.shape),
        None if row_weights is None else row_weights.new_empty(slots),
        tie.new_empty(0),
        *(ffn.empty_weight_gradient(weights) for weights in (up, down)),
        *(grad.new_empty(weights.shape[:2]) for weights in (up, down)),
    )
    return tuple(
        each if kept else None for each, kept in zip(made, [sends_back] * 3 + wanted, strict=True)
    )


backward = Op(
    "experts_backward(Tensor grad, Tensor? host_counts, Tensor? row_weights, Tensor? rows,"
    f" Tensor? preactivation, Tensor? inner, Tensor? y, {_NETWORK}, {_GEMMS}, bool sends_back,"
    f" bool[] wanted, {ops.ROUTE}) -> (Tensor?{', Tensor?' * 6})",
    _backward,
    _fake_backward,
    collective=True,
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: _Results) -> None:
    _, plan, arrivals, tie, host_counts, row_weights, rows, preactivation, inner, y = output
    ctx.is_tensor, ctx.gemms = [each is not None for each in inputs[:9]], inputs[11:16]
    ctx.mark_non_differentiable(*[kept for kept in output[1:] if kept is not None])
    # Frozen experts need not keep their rows.
    rows = rows if ctx.needs_input_grad[5] or preactivation is None else None
    inner = inner if ctx.needs_input_grad[7] else None
    kept = host_counts, row_weights, rows, preactivation, inner, y, *inputs[5:9]
    gradients.save_route(ctx, (plan, arrivals, tie, inputs[18], inputs[20], inputs[-1]), *kept)


def _gradients(ctx: Any, grad: Tensor | None, *_: Any) -> _Results:
    route, kept = gradients.saved_route(ctx)
    grad = gradients.gradient_of_sums(ctx, grad, route[2])
    # A zero-bubble schedule makes one pass for the tokens, and later one for the experts.
    now = torch_private.wanted_now(ctx, ctx.is_tensor)
    sends_back, wanted = now[0] or now[2] or now[4], [now[5], now[7], now[6], now[8]]
    if not (sends_back or any(wanted)):
        return only_wanted(ctx, None, None, None, grad)
    x, weights, anchor, up, down, up_bias, down_bias = backward(
        grad, *kept, *ctx.gemms, sends_back, wanted, *route
    )
    return only_wanted(ctx, x, None, weights, grad, anchor, up, up_bias, down, down_bias)


forward.set_gradient(_gradients, _save, results=1)
backward.set_gradient()
