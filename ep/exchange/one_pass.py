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
    stream, tokens = link.stream(static=True), x.shape[0]
    args, (rows, arrivals) = make_args(link, tokens, options), _sizes(link, options)
    try:
        tables = request.new_tables(link, tokens, options.layout)
        buffers = request.new_buffers(
            link, options, rows, arrivals, weighted=weights is not None, visible=False
        )
        _kept = (
            request.describe_rows(link, args, x, scales, options.fp8),
            request.describe_routing(args, ids, weights, tables),
        )
    except Exception as error:
        link.refuse_dispatch(error, static=True)
    request.describe_buffers(args, buffers)
    args.own_rows = buffers.x.data_ptr()
    link.endpoint.dispatch(args, stream)
    mark_stream(tables.plan, stream)
    return request.assemble(buffers, tables, request.new_tie(link, tokens, rows))


def make_args(link: Link, tokens: int, options: Options) -> _core.DispatchArgs:
    """All that does not depend on the tensors."""
    rows, arrivals = _sizes(link, options)
    args = _core.DispatchArgs()
    args.is_static = True
    args.layout = request.LAYOUTS[options.layout]
    args.room = _core.Room(options.align, rows[-1], math.prod(rows), arrivals)
    args.scratch = link.arena.scratch.static
    if options.max_tokens is not None and tokens > options.max_tokens:
        args.status = Verdict.REFUSED
        args.refusal = _core.Refusal(0, Cause.TOKENS, tokens, options.max_tokens)
    return args


def _sizes(link: Link, options: Options) -> tuple[tuple[int, ...], int]:
    """The result's rows, and the most tokens that can arrive."""
    assert options.max_tokens is not None and options.capacity is not None
    rows = request.row_shape(link, options.layout, options.capacity)
    return rows, link.settings.ranks * options.max_tokens
