"""The calls as torch.library ops: their schemas, their kernels, and their shapes for a compiler.

An `anchor` is an empty tensor that requires a gradient: it gives a call a backward pass even on an
idle rank, where no other input may. The last result of each backward op is the gradient of the
anchor or the tie. It is empty, but a compiler must keep the op to get it.

A `table` is a layer's placement (see `ep.balance.table`). The kernels write its counters without a
compiler's knowing, as an op with a gradient cannot say so. A backward op takes it only so that
compiled code saves it, and autograd raises if the experts have moved in between.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ep._base.profiling import profiled
from ep.exchange import fp8
from ep.exchange.checks import Options
from ep.exchange.layer import Layer, find_layer
from ep.exchange.op import Op

# A route, as the last arguments of an op. The native calls take all but the exchange's name.
ROUTE = "Tensor plan, Tensor arrivals, Tensor tie, str layout, bool static, str exchange"
_Results = tuple[Tensor | None, ...]


class Received(NamedTuple):
    """The results of a dispatch. The op adds a stand-in."""

    x: Tensor
    scales: Tensor | None
    weights: Tensor | None
    topk_idx: Tensor | None
    plan: Tensor
    arrivals: Tensor
    tie: Tensor
    host_counts: Tensor | None


def _stand_in(layer: Layer, x: Tensor, code: int) -> Tensor | None:
    """Shaped like the rows of a cast, but one element: -0, whose addition changes no bit."""
    if not code or not fp8.format_of(code).cast:
        return None
    return torch.full((), -0.0, dtype=layer.settings.dtype, device=x.device).expand(x.shape)


def _fake_rows(layer: Layer, like: Tensor, rows: Any, code: int) -> tuple[Tensor, Tensor | None]:
    hidden = layer.settings.hidden
    if not code:
        return like.new_empty((*rows, hidden), dtype=layer.settings.dtype), None
    format = fp8.format_of(code)
    scales = like.new_empty_strided(*format.scale_geometry(rows, hidden), dtype=format.scale_dtype)
    return like.new_empty((*rows, hidden), dtype=layer.checks.fp8_dtype), scales


def fake_received(layer: Layer, x: Tensor, weighted: bool, options: Options) -> Received:
    settings, experts, tokens = layer.settings, layer.checks.local_experts, x.shape[0]
    count: Any = options.capacity
    arrivals: Any
    host_counts = None
    if options.static and options.max_tokens is not None:
        arrivals = settings.ranks * options.max_tokens
    else:
        arrivals = torch.library.get_ctx().new_dynamic_size()
        host_counts = torch.empty(experts, dtype=torch.int32, device="cpu")
        if count is None or options.layout != "padded":
            count = torch.library.get_ctx().new_dynamic_size()
    rows = (experts, count) if options.layout == "padded" else (count,)
    slots = (*rows, settings.top_k) if options.layout == "rank" else rows
    words = layer.plan_words(0) + tokens * (layer.plan_words(1) - layer.plan_words(0))
    return Received(
        *_fake_rows(layer, x, rows, options.fp8),
        x.new_empty(slots, dtype=torch.float32) if weighted else None,
        x.new_empty(slots, dtype=torch.int64) if options.layout == "rank" else None,
        x.new_empty(words, dtype=torch.int32),
        x.new_empty((arrivals, settings.top_k + 2), dtype=torch.int32),
        x.new_empty((tokens, *rows, 0), dtype=torch.float32),
        host_counts,
    )


def _dispatch(*inputs: Any) -> _Results:
    layer = find_layer(inputs[-1])
    given: Any = *inputs[:4], *inputs[5:-2], None, inputs[-2]
    received = layer.dispatch(*given)
    return *received, _stand_in(layer, received[0], inputs[-3])


def _fake_dispatch(x: Tensor, ids: Tensor, weights: Tensor | None, *rest: Any) -> _Results:
    layer, options = find_layer(rest[-1]), Options(*rest[2:-2])
    received = fake_received(layer, x, weights is not None, options)
    return *received, _stand_in(layer, received.x, options.fp8)


dispatch = Op(
    "dispatch(Tensor x, Tensor ids, Tensor? weights, Tensor? scales, Tensor? anchor, str layout,"
    " int align, bool static, SymInt? max_tokens, SymInt? capacity, int fp8, Tensor? table,"
    " str exchange)"
    " -> (Tensor, Tensor?, Tensor?, Tensor?, Tensor, Tensor, Tensor, Tensor?, Tensor?)",
    _dispatch,
    _fake_dispatch,
    collective=True,
)


def _redispatch(x: Tensor, scales: Tensor | None, anchor: Any, code: int, *route: Any) -> _Results:
    layer = find_layer(route[-1])
    rows, row_scales, _ = layer.redispatch(route[:-1], x, scales, code)
    return rows, row_scales, _stand_in(layer, rows, code), route[2].new_empty(route[2].shape)


def _fake_redispatch(x: Tensor, scales: Any, anchor: Any, code: int, *route: Any) -> _Results:
    layer, tie = find_layer(route[-1]), route[2]
    rows, row_scales = _fake_rows(layer, x, tuple(tie.shape[1:-1]), code)
    return rows, row_scales, _stand_in(layer, rows, code), tie.new_empty(tie.shape)


redispatch = Op(
    f"redispatch(Tensor x, Tensor? scales, Tensor? anchor, int fp8, {ROUTE})"
    " -> (Tensor, Tensor?, Tensor?, Tensor)",
    _redispatch,
    _fake_redispatch,
    collective=True,
)


def _fake_sums(y: Tensor, *route: Any) -> Tensor:
    return y.new_empty((route[2].shape[0], y.shape[-1]))


def _fake_slots(values: Tensor, *route: Any) -> Tensor:
    shape = route[2].shape[0], find_layer(route[-1]).settings.top_k
    return values.new_empty(shape, dtype=torch.float32)


combine = Op(
    f"combine(Tensor y, Tensor? weights, Tensor? bias, {ROUTE}) -> Tensor",
    lambda y, weights, bias, *route: find_layer(route[-1]).combine(route[:-1], y, weights, bias)[0],
    lambda y, weights, bias, *route: _fake_sums(y, *route),
    collective=True,
)
combine_weights = Op(
    f"combine_weights(Tensor w, {ROUTE}) -> Tensor",
    lambda values, *route: find_layer(route[-1]).combine(route[:-1], None, values=values)[1],
    _fake_slots,
    collective=True,
)


@profiled("dispatch.backward")
def _dispatch_backward(
    rows: Tensor | None, values: Tensor | None, table: Any, *route: Any
) -> _Results:
    return *find_layer(route[-1]).combine(route[:-1], rows, values=values), route[2].new_empty(0)


def _fake_dispatch_backward(
    rows: Tensor | None, values: Tensor | None, table: Any, *route: Any
) -> _Results:
    return (
        None if rows is None else _fake_sums(rows, *route),
        None if values is None else _fake_slots(values, *route),
        route[2].new_empty(0),
    )


dispatch_backward = Op(
    f"dispatch_backward(Tensor? rows, Tensor? values, Tensor? table, {ROUTE})"
    " -> (Tensor?, Tensor?, Tensor)",
    _dispatch_backward,
    _fake_dispatch_backward,
    collective=True,
)


@profiled("combine.backward")
def _combine_backward(grad: Tensor, weights: Any, y: Tensor | None, *route: Any) -> _Results:
    rows, _, dots = find_layer(route[-1]).redispatch(route[:-1], grad, None, 0, weights, y)
    return rows, dots, route[2].new_empty(route[2].shape)


def _fake_combine_backward(grad: Tensor, weights: Any, y: Tensor | None, *route: Any) -> _Results:
    tie, rows = route[2], route[2].shape[1:-1]
    dots = None if y is None else y.new_empty(rows, dtype=torch.float32)
    return grad.new_empty((*rows, grad.shape[1])), dots, tie.new_empty(tie.shape)


combine_backward = Op(
    f"combine_backward(Tensor grad, Tensor? weights, Tensor? y, {ROUTE})"
    " -> (Tensor, Tensor?, Tensor)",
    _combine_backward,
    _fake_combine_backward,
    collective=True,
)

ALL = (dispatch, redispatch, combine, combine_weights, dispatch_backward, combine_backward)
