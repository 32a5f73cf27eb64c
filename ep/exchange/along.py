"""The host's part of the calls along an existing route: combine, redispatch and their kin."""

import math
import warnings
from typing import NamedTuple

import torch

from ep import _core
from ep._base.profiling import profiled
from ep.exchange import request
from ep.exchange.link import COMBINE_PAYLOADS, Link
from ep.exchange.memory import plain
from ep.exchange.tensors import (
    as_f32,
    is_kernel_ready,
    kernel_ready,
    overlap,
    pointer,
    protect_route,
)

# Reading `y` in place costs a second wait for the peers. A static call saves that time below this
# many bytes of tokens, by sending every row.
_WORTH_A_WAIT = 4 << 20


class Way(NamedTuple):
    """The parts of a route that ops take."""

    plan: torch.Tensor
    arrivals: torch.Tensor
    tie: torch.Tensor
    exchange: str
    layout: str
    static: bool


def describe_way(link: Link, args: _core.TransferArgs, way: Way) -> int:
    """Gives the stream."""
    stream = link.stream(static=way.static)
    protect_route(way.plan, way.arrivals, stream)
    args.is_static = way.static
    args.layout = request.LAYOUTS[way.layout]
    args.tokens, *rows, _ = way.tie.shape
    args.plan = way.plan.data_ptr()
    args.arrivals = way.arrivals.data_ptr()
    args.room = _core.Room(1, 0, math.prod(rows), way.arrivals.shape[0])
    return stream


@profiled("combine")
def combine(
    link: Link,
    way: Way,
    y: torch.Tensor | None,
    weights: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    values: torch.Tensor | None = None,
) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    """Sums `y`, returns `values` to their slots, or both. Only the first takes `weights`."""
    args, settings = _core.CombineArgs(), link.settings
    stream = describe_way(link, args, way)
    result = slots = None
    try:
        if y is not None:
            y = kernel_ready(y)
            bias = None if bias is None else kernel_ready(bias)
            result = out
            if result is None or not is_kernel_ready(result) or overlap(result, bias):
                result = plain.empty((args.tokens, settings.hidden), settings.dtype, link.device)
            args.bias = pointer(bias)
            args.out = result.data_ptr()
        if values is not None:
            weights = as_f32(values)
            slots = plain.empty((args.tokens, settings.top_k), torch.float32, link.device)
            args.values = slots.data_ptr()
            args.returns_values = True
            args.sums_rows = y is not None
            args.payload = COMBINE_PAYLOADS.index("weights" if y is None else "rows and weights")
        elif weights is not None:
            weights = as_f32(weights)
            args.weighted = True
        args.weights = pointer(weights)
        if way.static:
            args.scratch = link.arena.scratch.static
            if y is not None:
                offer_static(link, args, y, way.arrivals.shape[0])
        else:
            _offer(link, args, y, way.arrivals.shape[0])
    except Exception as error:
        link.refuse_combine(error, way.static, way.plan)

    link.launch(link.endpoint.combine, args, stream, "combine")
    if out is result and out is not None:
        torch.autograd.graph.increment_version(out)
    elif out is not None and result is not None:
        result = out.copy_(result)
    return result, slots


def _offer(link: Link, args: _core.CombineArgs, y: torch.Tensor | None, arrivals: int) -> None:
    """Says where peers will find `y`, and what is staged of it."""
    settings, staged = link.settings, 0
    if y is not None:
        args.rows = link.arena.table.locate(y)
        if settings.exact:
            staged = (
                0
                if args.rows.visible
                else min(y.numel() // settings.hidden, arrivals * settings.top_k)
            )
        elif args.layout is not _core.Layout.RANK or not args.rows.visible:
            staged = arrivals
    link.offer_scratch(args, link.budget.notes_bytes(arrivals), staged * settings.row_bytes)


def offer_static(link: Link, args: _core.CombineArgs, y: torch.Tensor, arrivals: int) -> None:
    args.own_rows = y.data_ptr()
    if arrivals * link.settings.row_bytes < _WORTH_A_WAIT:
        return
    rows = link.arena.table.locate(y)
    if link.arena.table.is_shared(rows):
        args.rows = rows
    elif rows.visible:
        warnings.warn(
            "ep: peers have yet to map the memory of this y, so a static combine copies it. They"
            " map it in the next call that is not static",
            RuntimeWarning,
            stacklevel=2,
        )


@profiled("redispatch")
def redispatch(
    link: Link,
    way: Way,
    x: torch.Tensor,
    scales: torch.Tensor | None = None,
    code: int = 0,
    weights: torch.Tensor | None = None,
    partners: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None]:
    """Gives the rows, times their `weights`; their scales; and their products with `partners`."""
    args, settings = _core.DispatchArgs(), link.settings
    stream = describe_way(link, args, way)
    args.along_route = True
    args.weighted = weights is not None
    fetched = way.static or args.weighted  # by the receivers, so no peer writes the result
    products = None
    try:
        shape, arrivals = tuple(way.tie.shape[1:-1]), way.arrivals.shape[0]
        _kept = request.describe_rows(link, args, x, scales, code)
        rows, row_scales = request.new_rows(
            link, shape, code, visible=not fetched, by_rank=way.layout == "rank"
        )
        args.scales.received = pointer(row_scales)
        if weights is not None:
            weights = as_f32(weights)
            args.weights = weights.data_ptr()
        if weights is not None and partners is not None:
            partners, products = kernel_ready(partners), weights.new_empty(shape)
            args.partners = partners.data_ptr()
            args.received_weights = products.data_ptr()
        if not fetched:
            link.receive_into(args, rows, row_scales, arrivals)
        else:
            args.own_rows = rows.data_ptr()
            if way.static:
                args.scratch = link.arena.scratch.static
            else:
                # Across nodes the rows wait at their receivers, and otherwise at their senders.
                waiting = arrivals if settings.node_count > 1 else args.tokens
                link.offer_scratch(args, 0, waiting * settings.row_bytes)
    except Exception as error:
        link.refuse_redispatch(error, way.static, way.plan)

    link.launch(link.endpoint.dispatch, args, stream, "redispatch")
    return rows, row_scales, products
