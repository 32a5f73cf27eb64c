"""The host's part of a dispatch.

A result's size is known only after the ranks have swapped counts. So that the device need not
wait for the host, the buffers are sized from the previous call, and the transfer is launched right
behind the plan. If any rank's guess is off, no row moves and the transfer is launched again.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from ep import _core
from ep._core import Verdict
from ep.errors import InputError, require_int
from ep.exchange.batch import Batch, Route
from ep.exchange.link import Link
from ep.exchange.settings import MAX_ALIGN
from ep.exchange.tensors import as_f32, kernel_ready, pointer, require_tensor

LAYOUTS = {"expert": _core.Layout.EXPERT, "rank": _core.Layout.RANK}
_SPARE_BYTES = 1 << 20  # a result may always hold this much more than it needs


class Size(NamedTuple):
    rows: int
    arrivals: int  # tokens received


@dataclass
class _Request:
    x: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor | None
    layout: str
    align: int
    plan: torch.Tensor
    counts: torch.Tensor
    offsets: torch.Tensor
    rank_counts: torch.Tensor

    def describe(self, args: _core.CommonArgs) -> None:
        args.layout = LAYOUTS[self.layout]
        args.weighted = self.weights is not None
        args.tokens = self.x.shape[0]
        args.plan = self.plan.data_ptr()


@dataclass
class _Buffers:
    x: torch.Tensor
    weights: torch.Tensor | None
    ids: torch.Tensor | None
    arrivals: torch.Tensor


class Dispatcher:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._last: dict[str, tuple[int, Size]] = {}  # by layout: tokens sent, and what came

    def run(
        self,
        x: torch.Tensor,
        topk_idx: torch.Tensor,
        topk_weights: torch.Tensor | None,
        layout: str,
        align: int,
    ) -> Batch:
        link = self._link
        stream = link.stream()
        try:
            request = self._prepare(x, topk_idx, topk_weights, layout, align)
        except Exception as error:
            link.refuse_dispatch(error)
        link.endpoint.plan(_plan_args(request), stream)

        size, guessed = self._guess(request), True
        while True:
            args = _dispatch_args(request)
            args.fresh_plan = guessed
            buffers = problem = None  # frees a wrong guess first
            try:
                buffers = self._allocate(request, size, args)
            except Exception as error:
                if guessed and size.rows:  # the real size may yet fit
                    size = Size(0, 0)
                    continue
                problem = error
            guessed = False
            args.status = link.status(problem)
            verdict = link.endpoint.dispatch(args, stream)
            report = link.endpoint.plan_report()
            size = Size(report.rows, report.arrivals)
            if verdict is Verdict.GO:
                break
            if report.bad_slot is not None:
                problem = self._bad_id(request.ids, report.bad_slot)
            link.settle(verdict, "dispatch", problem)

        assert buffers is not None
        self._last[layout] = (x.shape[0], size)
        return self._finish(request, buffers, size, stream)

    def _prepare(
        self, x: object, ids: object, weights: torch.Tensor | None, layout: str, align: int
    ) -> _Request:
        settings, device = self._link.settings, self._link.device
        if not isinstance(layout, str) or layout not in LAYOUTS:
            raise InputError(f"layout is {layout!r}; it must be 'expert' or 'rank'")
        align = require_int("align", align, 1, MAX_ALIGN)
        if layout == "rank" and align != 1:
            raise InputError(f"align is {align}; in rank layout it must be 1")
        x = require_tensor("x", x, ("tokens", settings.hidden), (settings.dtype,), device)
        tokens = x.shape[0]
        if tokens > settings.token_limit:
            raise InputError(
                f"x has {tokens} rows; this exchange's limit is {settings.token_limit}"
            )
        slots = (tokens, settings.top_k)
        ids = require_tensor("topk_idx", ids, slots, (torch.int32, torch.int64), device)
        if weights is not None:
            require_tensor("topk_weights", weights, slots, None, device)

        plan_bytes = _core.PLAN_BYTES + tokens * settings.top_k * _core.SLOT_BYTES
        experts = self._link.local_experts
        return _Request(
            x=kernel_ready(x, gaps=True),
            ids=ids.contiguous(),
            weights=as_f32(weights),
            layout=layout,
            align=align,
            plan=torch.empty(plan_bytes, dtype=torch.uint8, device=device),
            counts=torch.empty(experts, dtype=torch.int32, device=device),
            offsets=torch.empty(experts + 1, dtype=torch.int32, device=device),
            rank_counts=torch.empty(settings.ranks, dtype=torch.int32, device=device),
        )

    def _guess(self, request: _Request) -> Size:
        tokens, last = self._last.get(request.layout, (0, Size(0, 0)))
        if abs(request.x.shape[0] - tokens) > tokens // 8 or last.rows == 0:
            return Size(0, 0)
        spare = min(16, _SPARE_BYTES // self._link.settings.row_bytes)
        return Size(last.rows * 17 // 16 + spare, last.arrivals * 17 // 16 + spare)

    def _allocate(self, request: _Request, size: Size, args: _core.DispatchArgs) -> _Buffers:
        arena, settings, device = self._link.arena, self._link.settings, self._link.device
        by_rank = request.layout == "rank"
        slots = (size.rows, settings.top_k) if by_rank else (size.rows,)
        buffers = _Buffers(
            x=arena.empty(size.rows, settings.hidden, settings.dtype),
            weights=None
            if request.weights is None
            else torch.empty(slots, dtype=torch.float32, device=device),
            ids=torch.empty(slots, dtype=torch.int64, device=device) if by_rank else None,
            arrivals=torch.empty(
                (size.arrivals, settings.top_k + 1), dtype=torch.int32, device=device
            ),
        )
        args.rows = rows = arena.table.locate(buffers.x)
        arena.reserve_scratch(settings.scratch_bytes(size.arrivals, staged=not rows.visible))
        args.notes = arena.scratch_at(0)
        args.staging = arena.scratch_at(settings.notes_bytes(size.arrivals))
        # A result keeps its whole buffer, so a guess that is far too large is a miss as well.
        args.min_rows = size.rows * 4 // 5 - _SPARE_BYTES // settings.row_bytes
        args.max_rows = size.rows
        args.max_arrivals = size.arrivals
        args.received_weights = pointer(buffers.weights)
        args.received_ids = pointer(buffers.ids)
        args.arrivals = buffers.arrivals.data_ptr()
        return buffers

    def _bad_id(self, ids: torch.Tensor, slot: int) -> InputError:
        token, k = divmod(slot, ids.shape[1])
        return InputError(
            f"topk_idx[{token}, {k}] is {int(ids[token, k])}; it must be an expert from 0 to"
            f" {self._link.settings.num_experts - 1}, or -1 to skip the slot"
        )

    def _finish(self, request: _Request, buffers: _Buffers, size: Size, stream: int) -> Batch:
        for tensor in (buffers.x, buffers.weights, buffers.ids):
            if tensor is not None:
                tensor.resize_(size.rows, *tensor.shape[1:])
        route = Route(
            plan=request.plan,
            arrivals=buffers.arrivals.resize_(size.arrivals, buffers.arrivals.shape[1]),
            exchange_id=self._link.id,
            stream=stream,
            layout=request.layout,
            tokens=request.x.shape[0],
            rows=size.rows,
            host_counts=tuple(self._link.endpoint.counts()),
        )
        return Batch(
            x=buffers.x,
            weights=buffers.weights,
            topk_idx=buffers.ids,
            counts=request.counts,
            offsets=request.offsets if request.layout == "expert" else None,
            rank_counts=request.rank_counts,
            route=route,
        )


def _plan_args(request: _Request) -> _core.PlanArgs:
    args = _core.PlanArgs()
    request.describe(args)
    args.ids = request.ids.data_ptr()
    args.wide_ids = request.ids.dtype is torch.int64
    args.align = request.align
    args.counts = request.counts.data_ptr()
    args.offsets = request.offsets.data_ptr()
    args.rank_counts = request.rank_counts.data_ptr()
    return args


def _dispatch_args(request: _Request) -> _core.DispatchArgs:
    args = _core.DispatchArgs()
    request.describe(args)
    args.x = request.x.data_ptr()
    args.x_stride = request.x.stride(0) * request.x.itemsize
    args.weights = pointer(request.weights)
    args.align = request.align
    args.counts = request.counts.data_ptr()
    args.offsets = request.offsets.data_ptr()
    return args
