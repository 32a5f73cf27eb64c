"""The ops' backward passes. Each of dispatch and combine is the other's, along the same route.

Whether a backward pass calls its peers, and with what, never depends on which inputs require a
gradient, since that may differ between ranks.
"""

from typing import Any

from torch import Tensor

from ep._base.errors import InputError
from ep._base.torch_private import version_of
from ep.exchange import fp8, ops
from ep.exchange.layer import find_layer
from ep.exchange.op import only_wanted

_Gradients = tuple[Tensor | None, ...]


def save_route(ctx: Any, route: tuple[Any, ...], *tensors: Tensor | None) -> None:
    # Saved, not merely kept: so every rank's checkpoint is recomputed here, and up to here.
    ctx.save_for_backward(*route[:3], *tensors)
    ctx.names = route[3:]
    ctx.layer = find_layer(route[-1])  # which tells whether the exchange has been closed
    ctx.set_materialize_grads(False)


def save_table(ctx: Any, table: Tensor | None) -> None:
    """Hooks on saved tensors, as in checkpointing, would hide a change from autograd."""
    ctx.table, ctx.table_version = table, table is None or version_of(table)


def saved_table(ctx: Any) -> Tensor | None:
    table: Tensor | None = ctx.table
    if table is not None and version_of(table) != ctx.table_version:
        raise InputError(
            "the experts have moved since the forward pass; call ep.rebalance, and after it"
            " state_dict(), only between steps"
        )
    return table


def saved_route(ctx: Any) -> tuple[list[Any], list[Any]]:
    plan, arrivals, tie, *tensors = ctx.saved_tensors
    return [plan, arrivals, tie.detach(), *ctx.names], tensors


def _set_up_rows(ctx: Any, code: int, x: Tensor, scales: Tensor | None, weighted: bool) -> None:
    ctx.fp8, ctx.weighted = code, weighted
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
    table, (route, _) = saved_table(ctx), saved_route(ctx)
    # With the tie's gradient, a compiler sees this call follow combine's, even on an idle rank.
    route[2] = tie = route[2] if tie is None else tie
    settings, shape = ctx.layer.settings, tie.shape[1:-1]
    rows = stand_in if ctx.fp8 else rows
    if rows is None and (not ctx.fp8 or fp8.format_of(ctx.fp8).cast):
        rows = tie.new_zeros((*shape, settings.hidden), dtype=settings.dtype)
    if values is None and ctx.weighted:
        values = tie.new_zeros((*shape, settings.top_k) if route[3] == "rank" else shape)
    if rows is None and values is None:
        return None, None, None
    return tuple(ops.dispatch_backward(rows, values, table, *route))


def _set_up_dispatch(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
    got, (layout, _, static, _, _, code, table, exchange) = ops.Received(*output[:-1]), inputs[5:]
    save_route(ctx, (got.plan, got.arrivals, got.tie, layout, static, exchange))
    save_table(ctx, table)
    _set_up_rows(ctx, code, got.x, got.scales, got.weights is not None)


def _dispatch_backward(ctx: Any, *gradients: Any) -> _Gradients:
    given = ops.Received(*gradients[:-1])
    x, weights, anchor = _send_back(ctx, given.x, gradients[-1], given.weights, given.tie)
    return only_wanted(ctx, x, None, weights, None, anchor)


def _set_up_redispatch(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
    save_route(ctx, inputs[4:])
    save_table(ctx, None)
    _set_up_rows(ctx, inputs[3], output[0], output[1], False)


def _redispatch_backward(ctx: Any, *gradients: Tensor | None) -> _Gradients:
    x, _, anchor = _send_back(ctx, gradients[0], gradients[2], None, gradients[3])
    return only_wanted(ctx, x, None, anchor)


def _set_up_combine(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    y, weights = inputs[:2]
    save_route(
        ctx, inputs[3:], weights, y if weights is not None and weights.requires_grad else None
    )


def gradient_of_sums(ctx: Any, grad: Tensor | None, tie: Tensor) -> Tensor:
    """Zeros if nothing has used them on this rank."""
    settings = ctx.layer.settings
    return (
        tie.new_zeros((tie.shape[0], settings.hidden), dtype=settings.dtype)
        if grad is None
        else grad
    )


def _combine_backward(ctx: Any, grad: Tensor | None) -> _Gradients:
    route, (weights, y) = saved_route(ctx)
    grad = gradient_of_sums(ctx, grad, route[2])
    rows, dots, tie = ops.combine_backward(grad, weights, y, *route)
    return only_wanted(ctx, rows, dots, grad, None, None, tie)


def register_gradients() -> None:
    ops.dispatch.set_gradient(_dispatch_backward, _set_up_dispatch)
    ops.redispatch.set_gradient(_redispatch_backward, _set_up_redispatch)
    ops.combine.set_gradient(_combine_backward, _set_up_combine)
    for op in (ops.combine_weights, ops.dispatch_backward, ops.combine_backward):
        op.set_gradient()
