"""The calls as torch.library ops: their schemas, their kernels, and their shapes for a compiler.

The arguments have been checked. An `anchor` is an empty tensor that requires a gradient: it gives a
call a backward pass even on an idle rank, where no other input may.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ep._base.profiling import in_range, profiled
from ep.exchange import along, request
from ep.exchange.along import Way
from ep.exchange.inductor_order import keep_order
from ep.exchange.link import Link
from ep.exchange.one_pass import dispatch_in_one_pass
from ep.exchange.op import Op
from ep.exchange.planned import dispatch_by_plan
from ep.exchange.registry import find_link
from ep.exchange.request import Options, Received

_WAY = "Tensor plan, Tensor arrivals, Tensor tie, str exchange, str layout, bool static"


def _define(schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Op:
    def traced(*inputs: Any) -> Any:
        keep_order(COMMUNICATION_OPS)
        return fake(*inputs)

    return Op(schema, kernel, traced)


def run_dispatch(
    link: Link,
    x: Tensor,
    ids: Tensor,
    weights: Tensor | None,
    scales: Tensor | None,
    options: Options,
) -> Received:
    run = dispatch_in_one_pass if options.static else dispatch_by_plan
    with link:
        return in_range("dispatch", run)(link, x, ids, weights, scales, options)


def _dispatch(
    x: Tensor,
    ids: Tensor,
    weights: Tensor | None,
    scales: Tensor | None,
    anchor: Tensor | None,
    exchange: str,
    *given: Any,
) -> tuple[Tensor | None, ...]:
    link, options = find_link(exchange), Options(*given)
    received = run_dispatch(link, x, ids, weights, scales, options)
    return (*received[:2], request.new_stand_in(link, received.x, options.fp8), *received[3:])


def _fake_dispatch(
    x: Tensor,
    ids: Tensor,
    weights: Tensor | None,
    scales: Tensor | None,
    anchor: Tensor | None,
    exchange: str,
    *given: Any,
) -> tuple[Tensor | None, ...]:
    link, options = find_link(exchange), Options(*given)
    rows: Any = options.capacity
    arrivals: Any
    host_counts = None
    if options.static and options.max_tokens is not None:
        arrivals = link.settings.ranks * options.max_tokens
    else:
        arrivals = torch.library.get_ctx().new_dynamic_size()
        host_counts = torch.empty(link.local_experts, dtype=torch.int32, device="cpu")
        if rows is None or options.layout != "padded":
            rows = torch.library.get_ctx().new_dynamic_size()
    shape = request.row_shape(link, options.layout, rows)
    buffers = request.new_buffers(
        link, options, shape, arrivals, weighted=weights is not None, visible=False
    )
    received: Received = request.assemble(
        buffers,
        request.new_tables(link, x.shape[0], options.layout),
        request.new_tie(link, x.shape[0], shape),
        request.new_stand_in(link, buffers.x, options.fp8),
        host_counts,
    )
    return tuple(received)


dispatch = _define(
    "dispatch(Tensor x, Tensor ids, Tensor? weights, Tensor? scales, Tensor? anchor, str exchange,"
    " str layout, int align, bool static, SymInt? max_tokens, SymInt? capacity, int fp8)"
    " -> (Tensor, Tensor?, Tensor?, Tensor?, Tensor?, Tensor, Tensor?, Tensor, Tensor, Tensor,"
    " Tensor, Tensor?)",
    _dispatch,
    _fake_dispatch,
)


def _redispatch(
    x: Tensor, scales: Tensor | None, anchor: Tensor | None, code: int, *parts: Any
) -> tuple[Tensor | None, ...]:
    way = Way(*parts)
    with find_link(way.exchange) as link:
        rows, row_scales, _ = along.redispatch(link, way, x, scales, code)
    return rows, row_scales, request.new_stand_in(link, rows, code), _like_tie(way)


def _fake_redispatch(
    x: Tensor, scales: Tensor | None, anchor: Tensor | None, code: int, *parts: Any
) -> tuple[Tensor | None, ...]:
    way = Way(*parts)
    link = find_link(way.exchange)
    rows, row_scales = request.new_rows(link, way.tie.shape[1:-1], code, visible=False)
    return rows, row_scales, request.new_stand_in(link, rows, code), _like_tie(way)


redispatch = _define(
    f"redispatch(Tensor x, Tensor? scales, Tensor? anchor, int fp8, {_WAY})"
    " -> (Tensor, Tensor?, Tensor?, Tensor)",
    _redispatch,
    _fake_redispatch,
)


def _combine(y: Tensor, weights: Tensor | None, bias: Tensor | None, *parts: Any) -> Tensor | None:
    way = Way(*parts)
    with find_link(way.exchange) as link:
        return along.combine(link, way, y, weights, bias)[0]


def _fake_combine(y: Tensor, weights: Tensor | None, bias: Tensor | None, *parts: Any) -> Tensor:
    return y.new_empty((Way(*parts).tie.shape[0], y.shape[-1]))


combine = _define(
    f"combine(Tensor y, Tensor? weights, Tensor? bias, {_WAY}) -> Tensor", _combine, _fake_combine
)


def _combine_weights(values: Tensor, *parts: Any) -> Tensor | None:
    way = Way(*parts)
    with find_link(way.exchange) as link:
        return along.combine(link, way, None, values=values)[1]


def _fake_combine_weights(values: Tensor, *parts: Any) -> Tensor:
    way = Way(*parts)
    top_k = find_link(way.exchange).settings.top_k
    return values.new_empty((way.tie.shape[0], top_k), dtype=torch.float32)


combine_weights = _define(
    f"combine_weights(Tensor w, {_WAY}) -> Tensor", _combine_weights, _fake_combine_weights
)


# The last result of each backward op is the gradient of the anchor or the tie. It is empty, but a
# compiler must keep the op to get it.


@profiled("dispatch.backward")
def _dispatch_backward(
    rows: Tensor | None, values: Tensor | None, *parts: Any
) -> tuple[Tensor | None, ...]:
    way = Way(*parts)
    with find_link(way.exchange) as link:
        return *along.combine(link, way, rows, values=values), way.tie.new_empty(0)


def _fake_dispatch_backward(
    rows: Tensor | None, values: Tensor | None, *parts: Any
) -> tuple[Tensor | None, ...]:
    return (
        None if rows is None else _fake_combine(rows, None, None, *parts),
        None if values is None else _fake_combine_weights(values, *parts),
        Way(*parts).tie.new_empty(0),
    )


dispatch_backward = _define(
    f"dispatch_backward(Tensor? rows, Tensor? values, {_WAY}) -> (Tensor?, Tensor?, Tensor)",
    _dispatch_backward,
    _fake_dispatch_backward,
)


@profiled("combine.backward")
def _combine_backward(
    gradient: Tensor, weights: Tensor | None, y: Tensor | None, *parts: Any
) -> tuple[Tensor | None, ...]:
    way = Way(*parts)
    with find_link(way.exchange) as link:
        rows, _, products = along.redispatch(link, way, gradient, weights=weights, partners=y)
    return rows, products, _like_tie(way)


def _fake_combine_backward(
    gradient: Tensor, weights: Tensor | None, y: Tensor | None, *parts: Any
) -> tuple[Tensor | None, ...]:
    way = Way(*parts)
    shape = way.tie.shape[1:-1]
    products = None if y is None else y.new_empty(shape, dtype=torch.float32)
    return gradient.new_empty((*shape, gradient.shape[1])), products, _like_tie(way)


combine_backward = _define(
    f"combine_backward(Tensor gradient, Tensor? weights, Tensor? y, {_WAY})"
    " -> (Tensor, Tensor?, Tensor)",
    _combine_backward,
    _fake_combine_backward,
)


def _like_tie(way: Way) -> Tensor:
    return way.tie.new_empty(way.tie.shape)


COMMUNICATION_OPS = tuple(
    op.overload
    for op in (dispatch, redispatch, combine, combine_weights, dispatch_backward, combine_backward)
)
