"""A dispatch's options, the sizes that follow from them, and the tensors that it makes."""

from typing import NamedTuple

import torch

from ep import _core
from ep.exchange import fp8
from ep.exchange.link import Link
from ep.exchange.memory import plain
from ep.exchange.tensors import as_f32, kernel_ready, pointer

LAYOUTS = {"expert": _core.Layout.EXPERT, "rank": _core.Layout.RANK, "padded": _core.Layout.PADDED}


class Options(NamedTuple):
    """Checked already. A static call has both of its bounds."""

    layout: str
    align: int
    static: bool
    max_tokens: int | None
    capacity: int | None
    fp8: int


class Received(NamedTuple):
    """The results of the dispatch op, in its order."""

    x: torch.Tensor
    scales: torch.Tensor | None
    stand_in: torch.Tensor | None
    weights: torch.Tensor | None
    topk_idx: torch.Tensor | None
    counts: torch.Tensor
    offsets: torch.Tensor | None
    rank_counts: torch.Tensor
    plan: torch.Tensor
    arrivals: torch.Tensor
    tie: torch.Tensor
    host_counts: torch.Tensor | None


class Tables(NamedTuple):
    """What a dispatch makes whose size does not depend on the routing."""

    plan: torch.Tensor
    counts: torch.Tensor
    offsets: torch.Tensor | None
    rank_counts: torch.Tensor


class Buffers(NamedTuple):
    """The rest."""

    x: torch.Tensor
    scales: torch.Tensor | None
    weights: torch.Tensor | None
    topk_idx: torch.Tensor | None
    arrivals: torch.Tensor


def row_shape(link: Link, layout: str, matrix_rows: int) -> tuple[int, ...]:
    return (link.local_experts, matrix_rows) if layout == "padded" else (matrix_rows,)


def new_tables(link: Link, tokens: int, layout: str) -> Tables:
    settings, device, experts = link.settings, link.device, link.local_experts
    words = link.plan_head_words + tokens * settings.top_k * _core.SLOT_WORDS
    return Tables(
        plain.empty((words,), torch.int32, device),
        plain.empty((experts,), torch.int32, device),
        None if layout == "rank" else plain.empty((experts + 1,), torch.int32, device),
        plain.empty((settings.ranks,), torch.int32, device),
    )


def new_rows(
    link: Link, rows: tuple[int, ...], code: int, *, visible: bool, by_rank: bool = False
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """A result's rows, and their scales if `code` names an FP8 format."""
    hidden, device = link.settings.hidden, link.device
    dtype = link.fp8_dtype if code and link.fp8_dtype else link.settings.dtype
    if visible:
        x = link.empty((*rows, hidden), dtype)
    else:
        x = plain.empty((*rows, hidden), dtype, device)
    if not code:
        return x, None
    format = fp8.format_of(code)
    sizes, strides = format.scale_geometry(rows, hidden)
    if visible and by_rank and format.scale_layout == "row":  # senders can store those in place
        return x, link.empty(sizes, format.scale_dtype)
    return x, plain.allocator(device)(sizes, strides, format.scale_dtype)


def new_buffers(
    link: Link,
    options: Options,
    rows: tuple[int, ...],
    arrivals: int,
    *,
    weighted: bool,
    visible: bool,
) -> Buffers:
    device, top_k = link.device, link.settings.top_k
    by_rank = options.layout == "rank"
    slots = (*rows, top_k) if by_rank else rows
    x, scales = new_rows(link, rows, options.fp8, visible=visible, by_rank=by_rank)
    return Buffers(
        x,
        scales,
        plain.empty(slots, torch.float32, device) if weighted else None,
        plain.empty(slots, torch.int64, device) if by_rank else None,
        plain.empty((arrivals, link.arrival_fields), torch.int32, device),
    )


def new_tie(link: Link, tokens: int, rows: tuple[int, ...]) -> torch.Tensor:
    return plain.empty((tokens, *rows, 0), torch.float32, link.device)


def new_stand_in(link: Link, x: torch.Tensor, code: int) -> torch.Tensor | None:
    """Shaped like the rows of a cast, but one element: -0, whose addition changes no bit."""
    if not code or not fp8.format_of(code).cast:
        return None
    return torch.full((), -0.0, dtype=link.settings.dtype, device=link.device).expand(x.shape)


def describe_rows(
    link: Link, args: _core.DispatchArgs, x: torch.Tensor, scales: torch.Tensor | None, code: int
) -> tuple[torch.Tensor | None, ...]:
    """Points `args` at the rows to send. The caller keeps the result until it has launched."""
    x = kernel_ready(x, gaps=True)
    args.x = x.data_ptr()
    args.x_stride = x.stride(0) * x.itemsize
    args.tokens = x.shape[0]
    if code:
        format = fp8.format_of(code)
        args.payload = code
        format.describe(args.scales, link.settings.hidden)
        if scales is not None:
            scales = scales.resolve_neg().contiguous()
        elif not args.is_static:  # which casts straight into its scratch
            scales = plain.empty((args.tokens, args.scales.words), torch.float32, link.device)
        args.scales.sent = pointer(scales)
    return x, scales


def describe_routing(
    args: _core.DispatchArgs,
    ids: torch.Tensor,
    weights: torch.Tensor | None,
    tables: Tables,
) -> tuple[torch.Tensor | None, ...]:
    """The same for the ids and weights."""
    ids = ids.contiguous()
    args.ids = ids.data_ptr()
    args.wide_ids = ids.dtype is torch.int64
    if weights is not None:
        weights = as_f32(weights)
        args.weighted = True
        args.weights = weights.data_ptr()
    args.plan = tables.plan.data_ptr()
    args.counts = tables.counts.data_ptr()
    args.offsets = pointer(tables.offsets)
    args.rank_counts = tables.rank_counts.data_ptr()
    return ids, weights


def describe_buffers(args: _core.DispatchArgs, buffers: Buffers) -> None:
    args.received_weights = pointer(buffers.weights)
    args.received_ids = pointer(buffers.topk_idx)
    args.arrivals = buffers.arrivals.data_ptr()
    if buffers.scales is not None:
        args.scales.received = buffers.scales.data_ptr()


def assemble(
    buffers: Buffers,
    tables: Tables,
    tie: torch.Tensor,
    stand_in: torch.Tensor | None = None,
    host_counts: torch.Tensor | None = None,
) -> Received:
    x, scales, weights, topk_idx, arrivals = buffers
    plan, counts, offsets, rank_counts = tables
    return Received(
        x, scales, stand_in, weights, topk_idx, counts, offsets, rank_counts, plan, arrivals, tie,
        host_counts,
    )  # fmt: skip
