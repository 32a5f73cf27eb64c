"""A short way for static calls that look like an earlier one, as in decoding without a graph.

Such a call would pass the same checks and need no conversion, so it only allocates and launches.
Anything else finds no entry here, and goes the long way. Nothing records these calls.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ep import _core
from ep._base import backends
from ep._base.profiling import in_range
from ep.exchange import along, one_pass, request
from ep.exchange.batch import Batch, Route
from ep.exchange.fp8 import FP8
from ep.exchange.link import Link
from ep.exchange.memory import plain
from ep.exchange.request import Options
from ep.exchange.tensors import VECTOR_BYTES

_MOST_ENTRIES = 1024
_UNUSUAL = "unusual"
_CONSTANTS = (type(None), int, str, FP8)

_Geometry = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]


class _Dispatch(NamedTuple):
    args: _core.DispatchArgs
    results: list[_Geometry | None]
    options: Options
    tie: Tensor  # empty and without a gradient, so all batches can share it


def _looks(tensor: Any) -> Hashable:
    if tensor is None:
        return None
    is_plain = type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested
    if is_plain and tensor.is_contiguous() and not tensor.is_neg():
        return tensor.shape, tensor.dtype, tensor.device
    return _UNUSUAL


def _geometry(tensor: Tensor) -> _Geometry:
    return tuple(tensor.shape), tensor.stride(), tensor.dtype


def _remember(entries: dict[Hashable, Any], key: tuple[Hashable, ...], entry: object) -> None:
    if len(entries) == _MOST_ENTRIES:
        entries.clear()
    entries[key] = entry


class Repeats:
    def __init__(self, link: Link, name: str) -> None:
        self._link = link
        self._name = name
        self._dispatches: dict[Hashable, _Dispatch] = {}
        self._combines: dict[Hashable, tuple[_core.CombineArgs, _Geometry]] = {}

    def note_dispatch(
        self, inputs: tuple[Any, ...], given: tuple[Any, ...], options: Options, batch: Batch
    ) -> None:
        """After the long way has taken `x`, the ids and the weights, and `given` as options."""
        x, ids, weights = inputs
        if x.dtype is not self._link.settings.dtype or not _is_f32(weights):
            return
        key = (*map(_looks, inputs), *given)
        if any(type(option) not in _CONSTANTS for option in given) or _UNUSUAL in key:
            return
        with self._link as link:
            args = one_pass.make_args(link, x.shape[0], options)
        request.describe_rows(link, args, x, None, options.fp8)
        args.x_stride = x.shape[1] * x.itemsize  # a lone row may claim any stride
        args.wide_ids = ids.dtype is torch.int64
        args.weighted = weights is not None
        route = batch.route
        results = [batch.x, batch.scales, batch.weights, batch.topk_idx, batch.counts]
        results += [batch.offsets, batch.rank_counts, route.plan, route.arrivals]
        geometries = [None if result is None else _geometry(result) for result in results]
        with torch.inference_mode(False):
            entry = _Dispatch(args, geometries, options, torch.empty_like(route.tie))
        _remember(self._dispatches, key, entry)

    def dispatch(
        self, x: Tensor, ids: Tensor, weights: Any, given: tuple[Any, ...]
    ) -> Batch | None:
        link = self._link
        empty = plain.allocator(link.device)
        try:
            key = _looks(x), _looks(ids), _looks(weights), *given
            args, results, options, tie = self._dispatches[key]
            made: list[Any] = [result and empty(*result) for result in results]
        except (KeyError, TypeError, torch.OutOfMemoryError):
            return None
        if (source := x.data_ptr()) % VECTOR_BYTES:
            return None
        rows, scales, row_weights, row_ids, counts, offsets, rank_counts, plan, arrivals = made
        plan._ep_stream = stream = backends.current_stream(link.device)
        with link:
            args.x = source
            args.ids = ids.data_ptr()
            args.own_rows = rows.data_ptr()
            args.plan = plan.data_ptr()
            args.arrivals = arrivals.data_ptr()
            args.counts = counts.data_ptr()
            args.rank_counts = rank_counts.data_ptr()
            if weights is not None:
                args.weights = weights.data_ptr()
                args.received_weights = row_weights.data_ptr()
            if offsets is None:
                args.received_ids = row_ids.data_ptr()
            else:
                args.offsets = offsets.data_ptr()
            if scales is not None:
                args.scales.received = scales.data_ptr()
            in_range("dispatch", link.endpoint.dispatch)(args, stream)
        routing = counts, offsets, rank_counts
        route = Route(
            plan, arrivals, tie, None, *routing, row_ids, self._name, options.layout, True
        )
        dtype = link.settings.dtype
        return Batch(rows, row_weights, row_ids, *routing, route, scales, None, options.fp8, dtype)

    def note_combine(self, inputs: tuple[Any, ...], way: along.Way, result: Tensor) -> None:
        """After the long way has taken `y`, the weights and the bias."""
        y, weights, bias = inputs
        same_type = all(t is None or t.dtype is result.dtype for t in (y, bias))
        key = (*map(_looks, inputs), way.layout, way.tie.shape, way.arrivals.shape[0])
        if not same_type or not _is_f32(weights) or _UNUSUAL in key:
            return
        args = _core.CombineArgs()
        args.weighted = weights is not None
        with self._link as link:
            along.describe_way(link, args, way)
            args.scratch = link.arena.scratch.static
        _remember(self._combines, key, (args, _geometry(result)))

    def combine(self, y: Tensor, weights: Any, bias: Any, route: Route) -> Tensor | None:
        link = self._link
        stream = backends.current_stream(link.device)
        try:
            plan, arrivals = route.plan, route.arrivals.shape[0]
            # Only a plan as dispatch made it has the mark.
            if not route.static or route.exchange != self._name or plan._ep_stream != stream:  # type: ignore[attr-defined]
                return None
            key = _looks(y), _looks(weights), _looks(bias), route.layout, route.tie.shape, arrivals
            args, geometry = self._combines[key]
            result = plain.allocator(link.device)(*geometry)
        except (AttributeError, KeyError, torch.OutOfMemoryError):
            return None
        addend = 0 if bias is None else bias.data_ptr()
        if (y.data_ptr() | addend) % VECTOR_BYTES:
            return None
        with link:
            along.offer_static(link, args, y, arrivals)
            args.plan = plan.data_ptr()
            args.arrivals = route.arrivals.data_ptr()
            args.bias = addend
            args.out = result.data_ptr()
            if weights is not None:
                args.weights = weights.data_ptr()
            in_range("combine", link.endpoint.combine)(args, stream)
        return result


def _is_f32(weights: Tensor | None) -> bool:
    return weights is None or weights.dtype is torch.float32
