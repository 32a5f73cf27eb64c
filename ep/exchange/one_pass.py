"""The host's part of a static dispatch, which only allocates and launches."""

import math

import torch

from ep import _core
from ep._core import Cause, Verdict
from ep.exchange import request
from ep.exchange.link import Link
from ep.exchange.request import Options, Received
from ep.exchange.tensors import mark_stream


def dispatch_in_one_pass(
    link: Link,
    x: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor | None,
    scales: torch.Tensor | None,
    options: Options,
) -> Received:
    layout, align, _, max_tokens, capacity, code = options
    assert max_tokens is not None and capacity is not None
    stream, tokens = link.stream(static=True), x.shape[0]
    args = _core.DispatchArgs()
    args.is_static = True
    args.layout = request.LAYOUTS[layout]
    try:
        rows, arrivals = request.row_shape(link, layout, capacity), link.settings.ranks * max_tokens
        tables = request.new_tables(link, tokens, layout)
        buffers = request.new_buffers(
            link, options, rows, arrivals, weighted=weights is not None, visible=False
        )
        _kept = (
            request.describe_rows(link, args, x, scales, code),
            request.describe_routing(args, ids, weights, tables),
        )
    except Exception as error:
        link.refuse_dispatch(error, static=True)
    request.describe_buffers(args, buffers)
    args.rows = _core.Buffer(buffers.x.data_ptr(), None)
    args.room = _core.Room(align, capacity, math.prod(rows), arrivals)
    args.scratch = link.arena.static_scratch
    if tokens > max_tokens:
        args.status = Verdict.REFUSED
        args.refusal = _core.Refusal(0, Cause.TOKENS, tokens, max_tokens)
    link.endpoint.dispatch(args, stream)
    mark_stream(tables.plan, stream)
    return request.assemble(buffers, tables, request.new_tie(link, tokens, rows))
