"""The collective calls: each is checked, then run as an op or, when nothing watches, directly."""

import dataclasses

import torch

from ep._base.errors import InputError
from ep.exchange import along, ops
from ep.exchange.batch import Batch, Route
from ep.exchange.checks import Checks
from ep.exchange.gradients import register_gradients
from ep.exchange.link import Link
from ep.exchange.op import is_recorded
from ep.exchange.registry import register_link
from ep.exchange.repeats import Repeats
from ep.exchange.request import Received
from ep.exchange.tensors import overlap

register_gradients()


class Calls:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._name = register_link(link)
        self._settings, self._device = link.settings, link.device
        self.checks = Checks(
            self._name, link.settings, link.device, link.local_experts, link.fp8_dtype
        )
        self._repeats = Repeats(link, self._name)
        with torch.inference_mode(False):
            self._compiled_anchor = self._new_anchor()

    def _new_anchor(self) -> torch.Tensor:
        return torch.empty(0, dtype=torch.float32, device=self._device, requires_grad=True)

    def _anchor(self) -> torch.Tensor:
        # A leaf that outlives a step would tie a later graph capture to the stream of that step.
        return self._compiled_anchor if torch.compiler.is_compiling() else self._new_anchor()

    def dispatch(
        self,
        x: torch.Tensor,
        ids: torch.Tensor,
        weights: torch.Tensor | None,
        layout: str,
        align: int,
        static: bool,
        max_tokens: int | None,
        capacity: int | None,
        quantize: object,
        scales: torch.Tensor | None,
    ) -> Batch:
        checks, static, recorded = self.checks, bool(static), is_recorded()
        repeatable = static and not recorded and scales is None
        inputs, given = (x, ids, weights), (layout, align, max_tokens, capacity, quantize)
        if repeatable and (batch := self._repeats.dispatch(x, ids, weights, given)):
            return batch
        if static and self._settings.max_tokens is None:  # on all ranks alike
            raise InputError("a static call needs an exchange that was made with max_tokens")
        try:
            x, code = checks.payload(x, None, quantize, scales)
            checks.routing(x.shape[0], ids, weights)
            options = checks.options(layout, align, static, max_tokens, capacity, code)
        except Exception as error:
            with self._link as link:
                link.refuse_dispatch(error, static)
        if recorded:
            anchor = self._anchor()
            got = Received(*ops.dispatch(x, ids, weights, scales, anchor, self._name, *options))
        else:
            got = ops.run_dispatch(self._link, x, ids, weights, scales, options)
        routing = got.counts, got.offsets, got.rank_counts
        route = Route(
            got.plan,
            got.arrivals,
            got.tie,
            got.host_counts,
            *routing,
            got.topk_idx,
            self._name,
            layout,
            static,
        )
        dtype = self._settings.dtype
        batch = Batch(
            got.x, got.weights, got.topk_idx, *routing, route, got.scales, got.stand_in, code, dtype
        )
        if repeatable:
            self._repeats.note_dispatch(inputs, given, options, batch)
        return batch

    def redispatch(
        self, x: torch.Tensor, route: Route, quantize: object, scales: torch.Tensor | None
    ) -> Batch:
        way = None
        try:
            way = self.checks.way(route)
            x, code = self.checks.payload(x, route.tokens, quantize, scales)
        except Exception as error:
            with self._link as link:
                link.refuse_redispatch(error, *_what_is_known(way))
        # These rows owe nothing to the first dispatch's, so the tie starts anew.
        way = way._replace(tie=way.tie.detach())
        rows, row_scales, stand_in, tie = ops.redispatch(x, scales, self._anchor(), code, *way)
        routing = route.topk_idx, route.counts, route.offsets, route.rank_counts
        route = dataclasses.replace(route, tie=tie)
        return Batch(rows, None, *routing, route, row_scales, stand_in, code, self._settings.dtype)

    def combine(
        self,
        y: torch.Tensor,
        route: Route,
        weights: torch.Tensor | None,
        bias: torch.Tensor | None,
        out: torch.Tensor | None,
    ) -> torch.Tensor:
        checks, way, recorded, inputs = self.checks, None, is_recorded(), (y, weights, bias)
        repeatable = not recorded and out is None
        if repeatable and (result := self._repeats.combine(y, weights, bias, route)) is not None:
            return result
        try:
            way = checks.way(route)
            y = checks.rows("y", y, route.rows)
            if weights is not None:
                checks.row_weights(weights, route)
            if bias is not None:
                bias = checks.rows("bias", bias, (route.tokens,))
            if out is not None:
                checks.out(out, route)
                if not torch.compiler.is_compiling() and overlap(out, y):
                    raise InputError("out shares memory with y, which peers read; it must not")
        except Exception as error:
            with self._link as link:
                link.refuse_combine(error, *_what_is_known(way))
        if not recorded:
            with self._link as link:
                result, _ = along.combine(link, way, y, weights, bias, out)
            assert result is not None
            if repeatable and route.static:
                self._repeats.note_combine(inputs, way, result)
            return result
        if not way.tie.requires_grad:
            way = way._replace(tie=way.tie + self._anchor())
        summed: torch.Tensor = ops.combine(y, weights, bias, *way)
        if out is None:
            return summed
        if out.requires_grad and not torch.compiler.is_compiling() and not out._is_view():
            out.detach_()  # a buffer that is used again must not lead to its last step's graph
        return out.copy_(summed)

    def combine_weights(self, values: torch.Tensor, route: Route) -> torch.Tensor:
        way = None
        try:
            way = self.checks.way(route)
            self.checks.slot_values(values, route)
        except Exception as error:
            with self._link as link:
                link.refuse_combine(error, *_what_is_known(way))
        slots: torch.Tensor = ops.combine_weights(values, *way._replace(tie=way.tie.detach()))
        return slots


def _what_is_known(way: along.Way | None) -> tuple[bool, torch.Tensor | None]:
    """Without a valid route, a rank learns from its peers whether the call was static."""
    return (False, None) if way is None else (way.static, way.plan)
