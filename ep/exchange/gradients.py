"""The ops' backward passes. Each of dispatch and combine is the other's, along the same route.

Whether a backward pass calls its peers, and with what, never depends on which inputs require a
gradient, since that may differ between ranks.
"""

from typing import Any, NoReturn

from torch import Tensor

from ep._base.errors import Error
from ep.exchange import fp8, ops
from ep.exchange.along import Way
from ep.exchange.registry import find_link
from ep.exchange.request import Options, Received

_Gradients = tuple[Tensor | None, ...]


def _save(ctx: Any, way: Way, *tensors: Tensor | None) -> None:
    # Saved, not merely kept: so every rank's checkpoint is recomputed here, and up to here.
    ctx.save_for_backward(way.plan, way.arrivals, way.tie, *tensors)
    ctx.way = way[3:]
    ctx.link = find_link(way.exchange)  # which tells whether the exchange has been closed
    ctx.set_materialize_grads(False)


def _saved(ctx: Any) -> tuple[Way, list[Tensor | None]]:
    plan, arrivals, tie, *tensors = ctx.saved_tensors
    return Way(plan, arrivals, tie.detach(), *ctx.way), tensors


def _save_payload(ctx: Any, code: int, x: Tensor, scales: Tensor | None) -> None:
    ctx.fp8 = code
    if scales is not None:
        ctx.mark_non_differentiable(x, scales)


def _send_back(
    ctx: Any,
    rows: Tensor | None,
    stand_in: Tensor | None,
    values: Tensor | None,
    tie: Tensor | None,
) -> _Gradients:
    """The gradients of a dispatch's rows, weights and anchor."""
    way, _ = _saved(ctx)
    if tie is not None:  # so that a compiler sees this call follow combine's, even on an idle rank
        way = way._replace(tie=tie)
    settings, shape = ctx.link.settings, way.tie.shape[1:-1]
    rows = stand_in if ctx.fp8 else rows
    if rows is None and (not ctx.fp8 or fp8.format_of(ctx.fp8).cast):
        rows = way.tie.new_zeros((*shape, settings.hidden), dtype=settings.dtype)
    if values is None and ctx.weighted:
        values = way.tie.new_zeros((*shape, settings.top_k) if way.layout == "rank" else shape)
    if rows is None and values is None:
        return None, None, None
    return tuple(ops.dispatch_backward(rows, values, *way))


def _set_up_dispatch(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
    received, options = Received(*output), Options(*inputs[6:])
    way = Way(
        received.plan, received.arrivals, received.tie, inputs[5], options.layout, options.static
    )
    _save(ctx, way)
    _save_payload(ctx, options.fp8, received.x, received.scales)
    ctx.weighted = received.weights is not None


def _dispatch_backward(ctx: Any, *gradients: Any) -> _Gradients:
    given = Received(*gradients)
    x, weights, anchor = _send_back(ctx, given.x, given.stand_in, given.weights, given.tie)
    return _wanted(ctx, x, None, weights, None, anchor)


def _set_up_redispatch(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
    _save(ctx, Way(*inputs[4:]))
    _save_payload(ctx, inputs[3], output[0], output[1])
    ctx.weighted = False


def _redispatch_backward(ctx: Any, *gradients: Tensor | None) -> _Gradients:
    x, _, anchor = _send_back(ctx, gradients[0], gradients[2], None, gradients[3])
    return _wanted(ctx, x, None, anchor)


def _set_up_combine(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    y, weights = inputs[:2]
    needs_y = weights is not None and weights.requires_grad
    _save(ctx, Way(*inputs[3:]), weights, y if needs_y else None)


def _combine_backward(ctx: Any, gradient: Tensor | None) -> _Gradients:
    way, (weights, y) = _saved(ctx)
    if gradient is None:
        settings = ctx.link.settings
        gradient = way.tie.new_zeros((way.tie.shape[0], settings.hidden), dtype=settings.dtype)
    rows, products, tie = ops.combine_backward(gradient, weights, y, *way)
    return _wanted(ctx, rows, products, gradient, None, None, tie)


def _wanted(ctx: Any, *leading: Tensor | None) -> _Gradients:
    """One entry for each of the op's inputs."""
    return tuple(
        leading[index] if index < len(leading) and wanted else None
        for index, wanted in enumerate(ctx.needs_input_grad)
    )


def _no_second_derivative(ctx: Any, *gradients: Tensor) -> NoReturn:
    raise Error(
        "ep has no second derivatives, and none of combine_weights, which is a backward pass itself"
    )


def register_gradients() -> None:
    ops.dispatch.set_gradient(_dispatch_backward, _set_up_dispatch)
    ops.redispatch.set_gradient(_redispatch_backward, _set_up_redispatch)
    ops.combine.set_gradient(_combine_backward, _set_up_combine)
    for op in (ops.combine_weights, ops.dispatch_backward, ops.combine_backward):
        op.set_gradient(_no_second_derivative)
