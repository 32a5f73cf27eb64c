"""The host's part of a dispatch that is not static.

A result's size is known only after the ranks have swapped counts. So that the device need not
wait for the host, the buffers are sized from the previous call, and the transfer is launched right
behind the plan. If any rank's guess is off, no row moves and the transfer is launched again.
"""

import math
from typing import NamedTuple

import numpy as np
import torch

from ep import _core
from ep._base.profiling import in_range
from ep._core import Cause, Verdict
from ep.exchange import fp8, request
from ep.exchange.link import Link
from ep.exchange.refusals import explain_cause
from ep.exchange.request import Buffers, Options, Received
from ep.exchange.tensors import mark_stream

_SPARE_BYTES = 1 << 20  # a result may always hold this much more than it needs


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
    in_range("dispatch.plan", link.endpoint.plan)(args, stream)

    size = _guess(link, tokens, options)
    args.fresh_plan = True
    while True:
        buffers = problem = None  # frees a wrong guess first
        try:
            buffers = _allocate(link, options, size, args)
        except Exception as error:
            if args.fresh_plan and size.matrix_rows:  # the real size may yet fit
                size = Size(0, 0)
                continue
            problem = error
        # Memory that the arena has just given back is free only once the peers have let go of it.
        args.status = link.status(None if link.arena.table.retired else problem)
        verdict = in_range("dispatch.transfer", link.endpoint.dispatch)(args, stream)
        args.fresh_plan = False
        report = link.endpoint.plan_report()
        size = Size(report.matrix_rows, report.arrivals)
        if link.budget.can_be_crowded:
            link.budget.note_tokens(report.most_tokens)
        if verdict is Verdict.GO:
            break
        link.check()  # after a failure the report means nothing
        if (slot := report.bad_slot) is not None:
            problem = explain_cause(Cause.EXPERT, int(ids.flatten()[slot]), slot, link.settings)
        link.settle(verdict, "dispatch", problem)
        args.in_windows |= verdict is Verdict.CROWDED

    assert buffers is not None
    link.last_sizes[options.layout] = (tokens, *size)
    rows = request.row_shape(link, options.layout, size.matrix_rows)
    _trim(link, buffers, options, rows, size.arrivals)
    mark_stream(tables.plan, stream)
    host_counts = torch.from_numpy(np.array(link.endpoint.counts(), dtype=np.int32))
    return request.assemble(buffers, tables, request.new_tie(link, tokens, rows), None, host_counts)


def _guess(link: Link, tokens: int, options: Options) -> Size:
    last_tokens, rows, arrivals = link.last_sizes.get(options.layout, (0, 0, 0))
    if abs(tokens - last_tokens) > last_tokens // 8 or rows == 0:
        return Size(0, 0)
    spare = min(16, _SPARE_BYTES // link.settings.row_bytes)
    rows = rows * 17 // 16 + (0 if options.layout == "padded" else spare)
    if options.capacity is not None:
        rows = options.capacity if options.layout == "padded" else min(rows, options.capacity)
    return Size(rows, arrivals * 17 // 16 + spare)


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
    # A result keeps its whole buffer, so a guess that is far too large is a miss as well.
    args.min_rows = rows * 4 // 5 - _SPARE_BYTES // settings.row_bytes
    return buffers


def _trim(
    link: Link, buffers: Buffers, options: Options, rows: tuple[int, ...], arrivals: int
) -> None:
    for tensor in (buffers.x, buffers.weights, buffers.topk_idx):
        if tensor is not None:
            tensor.resize_(*rows, *tensor.shape[len(rows) :])
    buffers.arrivals.resize_(arrivals, link.arrival_fields)
    if buffers.scales is not None:
        format = fp8.format_of(options.fp8)
        buffers.scales.as_strided_(*format.scale_geometry(rows, link.settings.hidden))
