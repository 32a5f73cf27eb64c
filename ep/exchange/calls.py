"""Sends tokens to their experts' ranks and sums the results back.

T tokens on this rank, H hidden, K top-k, E experts, R ranks.
"""

import dataclasses
from typing import Literal, TypedDict, Unpack, overload

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ep._base import backends, torch_private
from ep._base.errors import Error, InputError
from ep._core import Cause, Phase
from ep.comm.group import Group
from ep.exchange import ops
from ep.exchange.batch import Batch, Route
from ep.exchange.checks import Checks, Options
from ep.exchange.communicator import Communicator
from ep.exchange.fp8 import FP8
from ep.exchange.gradients import register_gradients
from ep.exchange.layer import Layer
from ep.exchange.op import is_recorded, is_watched
from ep.exchange.pending import Pending, SideStream
from ep.exchange.tensors import overlap

register_gradients()

# Values of these types are equal only if they mean the same, and never change.
_CONSTANTS = {type(None), int, str, FP8}


class _Rows(TypedDict, total=False):
    quantize: str | FP8 | None
    scales: Tensor | None


class _Dispatch(_Rows, total=False):
    layout: str
    align: int
    static: bool
    max_tokens: int | None
    capacity: int | None


class _Combine(TypedDict, total=False):
    bias: Tensor | None
    out: Tensor | None


class Calls:
    """Those of an `Exchange`, which sets these attributes."""

    group: Group
    hidden: int
    dtype: torch.dtype
    max_tokens: int | None
    local_experts: list[int]
    _communicator: Communicator
    _layer: Layer
    _experts_layer: Layer
    _name: str
    _checks: Checks
    _side_stream: SideStream
    _compiled_anchor: Tensor

    @overload
    def dispatch(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor | None = None,
        *,
        async_op: Literal[False] = False,
        **options: Unpack[_Dispatch],
    ) -> Batch: ...
    @overload
    def dispatch(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor | None = None,
        *,
        async_op: Literal[True],
        **options: Unpack[_Dispatch],
    ) -> Pending[Batch]: ...
    def dispatch(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor | None = None,
        *,
        layout: str = "expert",
        align: int = 1,
        static: bool = False,
        max_tokens: int | None = None,
        capacity: int | None = None,
        quantize: str | FP8 | None = None,
        scales: Tensor | None = None,
        async_op: bool = False,
    ) -> Batch | Pending[Batch]:
        """Sends each row of `x` [T, H] to the experts in `topk_idx` [T, K]; -1 skips a slot.

        Args:
            layout: "expert" gives a row for each (token, slot) routed here, grouped by expert, each
                group starting at a multiple of `align`. "padded" is the same as [L, capacity, H].
                "rank" gives a row for each token.
            static: shapes do not depend on the routing and the host never waits, so a graph can
                capture the call. `max_tokens` bounds every rank's T, and `x` has `capacity` rows.
            quantize: casts the rows to FP8 while sending them.
            scales: [T, blocks], for an `x` that is FP8 already.
        """
        options = self._options(layout, align, static, max_tokens, capacity, quantize, scales)
        inputs = x, topk_idx, topk_weights, scales, options
        return (
            self._side_stream.start(self._dispatch, inputs) if async_op else self._dispatch(*inputs)
        )

    def _options(
        self,
        layout: str,
        align: int,
        static: bool,
        max_tokens: int | None,
        capacity: int | None,
        quantize: object,
        scales: Tensor | None = None,
        for_experts: bool = False,
    ) -> Options:
        static = bool(static)
        if static and self.max_tokens is None:  # on all ranks alike
            raise InputError("a static call needs an exchange that was made with max_tokens")
        given = layout, align, static, max_tokens, capacity, quantize
        try:
            if scales is None and not is_compiling():
                kinds = {
                    type(layout),
                    type(align),
                    type(max_tokens),
                    type(capacity),
                    type(quantize),
                }
                if kinds <= _CONSTANTS:
                    return self._layer.known_options(*given)
            return self._checks.options(*given, scales)
        except Exception as error:
            (self._experts_layer if for_experts else self._layer).refuse(Phase.PLAN, error, static)

    def _dispatch(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor | None,
        scales: Tensor | None,
        options: Options,
        table: Tensor | None = None,
    ) -> Batch:
        if torch.is_grad_enabled() or is_compiling() or torch_private.dispatch_modes():
            x = self._traceable(x, ids, weights, scales, options)
            *got, stand_in = ops.dispatch(
                x, ids, weights, scales, self._anchor(x), *options, table, self._name
            )
        else:
            got, stand_in = (
                self._layer.dispatch(x, ids, weights, scales, *options, None, table),
                None,
            )
        rows, row_scales, row_weights, row_ids, plan, arrivals, tie, host_counts = got
        form = options.layout, options.static, self._name, len(self.local_experts), self.group.size
        route = Route(plan, arrivals, tie, host_counts, row_ids, *form)
        return Batch(
            rows, row_weights, row_ids, route, row_scales, stand_in, options.fp8, self.dtype
        )

    def _traceable(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor | None,
        scales: Tensor | None,
        options: Options,
        for_experts: bool = False,
    ) -> Tensor:
        """The native call checks its tensors, but a compiler or a mode must not see wrong ones."""
        try:
            return (
                self._checks.dispatch(x, ids, weights, scales, options.fp8) if is_watched() else x
            )
        except Exception as error:
            (self._experts_layer if for_experts else self._layer).refuse(
                Phase.PLAN, error, options.static
            )

    def _anchor(self, x: object = None) -> Tensor | None:
        """See `ops`. In eager code, rows that require a gradient are anchor enough."""
        if is_compiling():
            return self._compiled_anchor
        if isinstance(x, Tensor) and x.requires_grad and x.itemsize > 1:
            return None
        # A leaf that outlives a step would tie a later graph capture to the stream of that step.
        return torch.empty(0, dtype=torch.float32, device=self.group.device, requires_grad=True)

    def _require_own(self, route: Route) -> None:
        if not isinstance(route, Route):
            raise InputError(f"route is a {type(route).__name__}; it must be a batch's `route`")
        if route.exchange != self._name:
            raise InputError(
                "route comes from another exchange; it must come from this one's dispatch"
            )

    def _parts(self, route: Route, phase: Phase) -> tuple[Tensor, Tensor, Tensor, str, bool]:
        """Without a valid route, a rank learns from its peers whether the call was static."""
        try:
            self._require_own(route)
            if is_compiling():
                self._checks.tables(route.plan, route.arrivals)
        except InputError as error:
            self._layer.refuse(phase, error, False)
        return route.plan, route.arrivals, route.tie, route.layout, route.static

    @overload
    def combine(
        self,
        y: Tensor,
        route: Route,
        *,
        weights: Tensor | None,
        async_op: Literal[False] = False,
        **options: Unpack[_Combine],
    ) -> Tensor: ...
    @overload
    def combine(
        self,
        y: Tensor,
        route: Route,
        *,
        weights: Tensor | None,
        async_op: Literal[True],
        **options: Unpack[_Combine],
    ) -> Pending[Tensor]: ...
    def combine(
        self,
        y: Tensor,
        route: Route,
        *,
        weights: Tensor | None,
        bias: Tensor | None = None,
        out: Tensor | None = None,
        async_op: bool = False,
    ) -> Tensor | Pending[Tensor]:
        """Gives each token `bias[t]` plus the sum of `weights[row] * y[row]` over its rows.

        `y` has a row for each row of the batch. `weights=None` is a plain sum.
        """
        inputs = y, route, weights, bias, out
        return (
            self._side_stream.start(self._combine, inputs) if async_op else self._combine(*inputs)
        )

    def _combine(
        self,
        y: Tensor,
        route: Route,
        weights: Tensor | None,
        bias: Tensor | None,
        out: Tensor | None,
        by_source: tuple[Tensor, Tensor, Tensor] | None = None,
    ) -> Tensor:
        """An exact exchange's `by_source` has the tokens' own weights, their ids, and the ids that
        were sent. Autograd and compilers do not see such a call."""
        plan, arrivals, tie, layout, static = parts = self._parts(route, Phase.COMBINE_START)
        watched = is_compiling() or torch_private.dispatch_modes() > 0
        try:
            if watched or out is not None:
                y, bias = self._checks.combine(tie, layout, y, weights, bias)
            if out is not None:
                self._checks.out(out, tie.shape[0])
                if not is_compiling() and overlap(out, y):
                    raise InputError("out shares memory with y, which peers read; it must not")
        except Exception as error:
            self._layer.refuse(Phase.COMBINE_START, error, static, plan)
        sums: Tensor
        if by_source is None and (watched or torch.is_grad_enabled()):
            if not tie.requires_grad and (anchor := self._anchor()) is not None:
                tie = tie + anchor
            sums = ops.combine(y, weights, bias, plan, arrivals, tie, layout, static, self._name)
            if (
                out is not None
                and out.requires_grad
                and not is_compiling()
                and torch_private.base_of(out) is None
            ):
                out.detach_()  # a buffer that is used again must not lead to its last step's graph
        else:
            direct = None if out is None or overlap(out, bias) else out
            sums, _ = self._layer.combine(
                parts, y, weights, bias, None, direct, False, False, by_source
            )
        if sums is out:
            torch.autograd.graph.increment_version(out)
        return sums if out is None or sums is out else out.copy_(sums)

    @overload
    def redispatch(
        self, x: Tensor, route: Route, *, async_op: Literal[False] = False, **options: Unpack[_Rows]
    ) -> Batch: ...
    @overload
    def redispatch(
        self, x: Tensor, route: Route, *, async_op: Literal[True], **options: Unpack[_Rows]
    ) -> Pending[Batch]: ...
    def redispatch(
        self,
        x: Tensor,
        route: Route,
        *,
        quantize: str | FP8 | None = None,
        scales: Tensor | None = None,
        async_op: bool = False,
    ) -> Batch | Pending[Batch]:
        """Sends new rows [T, H] along an old route. The batch has no weights."""
        inputs = x, route, quantize, scales
        return (
            self._side_stream.start(self._redispatch, inputs)
            if async_op
            else self._redispatch(*inputs)
        )

    def _redispatch(
        self, x: Tensor, route: Route, quantize: object, scales: Tensor | None
    ) -> Batch:
        plan, arrivals, tie, layout, static = parts = self._parts(route, Phase.REDISPATCH)
        try:
            code = self._checks.fp8_code(quantize, scales)
            x = self._checks.payload(x, tie.shape[0], scales, code) if is_watched() else x
        except Exception as error:
            self._layer.refuse(Phase.REDISPATCH, error, static, plan)
        if is_recorded():
            # These rows owe nothing to the first dispatch's, so the tie starts anew.
            parts = plan, arrivals, tie.detach(), layout, static
            rows, row_scales, stand_in, tie = ops.redispatch(
                x, scales, self._anchor(x), code, *parts, self._name
            )
        else:
            (rows, row_scales, _), stand_in, tie = (
                self._layer.redispatch(parts, x, scales, code),
                None,
                tie.detach(),
            )
        route = dataclasses.replace(route, tie=tie)
        return Batch(rows, None, route.topk_idx, route, row_scales, stand_in, code, self.dtype)

    @overload
    def combine_weights(
        self, w: Tensor, route: Route, *, async_op: Literal[False] = False
    ) -> Tensor: ...
    @overload
    def combine_weights(
        self, w: Tensor, route: Route, *, async_op: Literal[True]
    ) -> Pending[Tensor]: ...
    def combine_weights(
        self, w: Tensor, route: Route, *, async_op: bool = False
    ) -> Tensor | Pending[Tensor]:
        """Returns values shaped like `batch.weights` to their slots: f32 [T, K], 0 if skipped."""
        if async_op:
            return self._side_stream.start(self.combine_weights, (w, route))
        plan, arrivals, tie, layout, static = self._parts(route, Phase.COMBINE_START)
        try:
            self._checks.slot_values(tie, layout, w)
        except Exception as error:
            self._layer.refuse(Phase.COMBINE_START, error, static, plan)
        slots: Tensor = ops.combine_weights(
            w, plan, arrivals, tie.detach(), layout, static, self._name
        )
        return slots

    def empty(self, route: Route) -> Tensor:
        """An uninitialised `y` that peers can read in place, which makes `combine` faster."""
        self._require_own(route)
        shape, device = (*route.rows, self.hidden), self.group.device
        # Only torch's own memory can be reserved for a graph.
        if is_compiling() or self._communicator.is_capturing() or self._communicator.masks:
            return torch.empty(shape, dtype=self.dtype, device=device)
        with self._communicator as communicator:
            try:
                return communicator.arena.empty(shape, self.dtype, backends.current_stream(device))
            except Error as error:  # the peers raise too, whichever call they make next
                self._layer.refuse(
                    Phase.COMBINE_START, error, route.static, route.plan, Cause.MEMORY
                )
