"""The host's part of a dispatch that is not static.

A result's size is known only after the ranks have swapped counts.
"""

import math
from typing import NamedTuple

import torch

from ep import _core
from ep._base.profiling import in_range
from ep._core import Cause, Verdict
from ep.exchange import request
from ep.exchange.link import Link
from ep.exchange.refusals import explain_cause
from ep.exchange.request import Buffers, Options, Received
from ep.exchange.tensors import mark_stream


class Size(NamedTuple):
    matrix_rows: int  # in padded layout, of each expert
    arrivals: int  # tokens received


def dispatch_by_plan(
    link: Link,
    x: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor | None,
    scales: torch.Tensor | None,
    options: Options,
) -> Received:
    stream, tokens = link.stream(static=False), x.shape[0]
    args = _core.DispatchArgs()
    args.layout = request.LAYOUTS[options.layout]
    args.room = _core.Room(options.align, options.capacity or 0, 0, 0)
    try:
        if options.max_tokens is not None and tokens > options.max_tokens:
            raise explain_cause(Cause.TOKENS, tokens, options.max_tokens, link.settings)
        tables = request.new_tables(link, tokens, options.layout)
        _kept = (
            request.describe_rows(link, args, x, scales, options.fp8),
            request.describe_routing(args, ids, weights, tables),
        )
    except Exception as error:
        link.refuse_dispatch(error, static=False)
    verdict = in_range("dispatch.plan", link.endpoint.plan)(args, stream)
    report = link.endpoint.plan_report()
    if verdict is not Verdict.GO:
        link.check()  # after a failure the report means nothing
        bad = None
        if (slot := report.bad_slot) is not None:
            bad = explain_cause(Cause.EXPERT, int(ids.flatten()[slot]), slot, link.settings)
        link.settle(verdict, "dispatch", bad)
    size = Size(report.matrix_rows, report.arrivals)
    if link.budget.can_be_crowded:
        link.budget.note_tokens(report.most_tokens)
    args.fresh_plan = True
    while True:
        buffers = problem = None
        try:
            buffers = _allocate(link, options, size, args)
        except Exception as error:
            problem = error
        # Memory that the arena has just given back is free only once the peers have let go of it.
        args.status = link.status(None if link.arena.table.retired else problem)
        verdict = in_range("dispatch.transfer", link.endpoint.dispatch)(args, stream)
        args.fresh_plan = False
        if verdict is Verdict.GO:
            break
        link.settle(verdict, "dispatch", problem)
        args.in_windows |= verdict is Verdict.CROWDED

    assert buffers is not None
    rows = request.row_shape(link, options.layout, size.matrix_rows)
    mark_stream(tables.plan, stream)
    host_counts = torch.from_numpy(
        np.array(link.endpoint.counts(link.local_experts), dtype=np.int32)
    )
    return request.assemble(buffers, tables, request.new_tie(link, tokens, rows), None, host_counts)


def _allocate(link: Link, options: Options, size: Size, args: _core.DispatchArgs) -> Buffers:
    settings = link.settings
    if options.capacity is not None and size.matrix_rows > options.capacity:
        raise explain_cause(Cause.ROWS, size.matrix_rows, options.capacity, settings)
    shape = request.row_shape(link, options.layout, size.matrix_rows)
    rows = settings.checked_rows(math.prod(shape))
    buffers = request.new_buffers(
        link, options, shape, size.arrivals, weighted=args.weighted, visible=True
    )
    request.describe_buffers(args, buffers)
    link.receive_into(args, buffers.x, buffers.scales, size.arrivals)
    args.room = _core.Room(options.align, 0, rows, size.arrivals)
    return buffers
