"""The host's part of a combine."""

import torch

from ep import _core
from ep._core import Verdict
from ep.errors import InputError
from ep.exchange.batch import Route
from ep.exchange.dispatch import LAYOUTS
from ep.exchange.link import Link
from ep.exchange.tensors import as_f32, is_kernel_ready, kernel_ready, pointer, require_tensor


def require_route(link: Link, route: object) -> Route:
    if not isinstance(route, Route):
        raise InputError(f"route is a {type(route).__name__}; it must be a batch's `route`")
    if route.exchange_id != link.id:
        raise InputError("route comes from another exchange; it must come from this one's dispatch")
    require_tensor("route.plan", route.plan, ("bytes",), (torch.uint8,), link.device)
    require_tensor("route.arrivals", route.arrivals, ("rows", "slots"), (torch.int32,), link.device)
    return route


def combine(
    link: Link,
    y: torch.Tensor,
    route: Route,
    weights: torch.Tensor | None,
    bias: torch.Tensor | None,
    out: torch.Tensor | None,
) -> torch.Tensor:
    stream = link.stream()
    try:
        _check(link, y, require_route(link, route), weights, bias, out)
        y, weights = kernel_ready(y), as_f32(weights)
        bias = None if bias is None else kernel_ready(bias)
        result = out
        if result is None or not is_kernel_ready(result) or _overlap(result, bias):
            result = y.new_empty((route.tokens, link.settings.hidden))
        args = _combine_args(link, y, route, weights)
        args.bias = pointer(bias)
        args.out = result.data_ptr()
    except Exception as error:
        link.refuse_combine(error)

    if stream != route.stream:  # callers cannot be expected to protect a route's tensors
        for tensor in (route.plan, route.arrivals):
            tensor.record_stream(torch.cuda.current_stream(link.device))
    while True:
        args.status = link.status(None)
        verdict = link.endpoint.combine(args, stream)
        if verdict is Verdict.GO:
            break
        link.settle(verdict, "combine", None)

    if out is None:
        return result
    if result is out:
        torch.autograd.graph.increment_version(out)
        return out
    return out.copy_(result)


def _check(
    link: Link,
    y: torch.Tensor,
    route: Route,
    weights: torch.Tensor | None,
    bias: torch.Tensor | None,
    out: torch.Tensor | None,
) -> None:
    hidden, dtypes, device = link.settings.hidden, (link.settings.dtype,), link.device
    require_tensor("y", y, (route.rows, hidden), dtypes, device)
    if weights is not None:
        if route.layout == "rank" and getattr(weights, "ndim", 0) == 2:
            raise InputError(
                f"weights has shape {list(weights.shape)}; it must have one value a row. In rank"
                " layout, apply batch.weights to y yourself and pass weights=None"
            )
        require_tensor("weights", weights, (route.rows,), None, device)
    if bias is not None:
        require_tensor("bias", bias, (route.tokens, hidden), dtypes, device)
    if out is not None:
        require_tensor("out", out, (route.tokens, hidden), dtypes, device)
        if _overlap(out, y):
            raise InputError("out shares memory with y, which peers read; it must be separate")
        if out.requires_grad and torch.is_grad_enabled():
            raise InputError("out requires a gradient; it must not, since it is overwritten")


def _overlap(first: torch.Tensor, second: torch.Tensor | None) -> bool:
    def end(tensor: torch.Tensor) -> int:
        last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
        return tensor.data_ptr() + (last + 1) * tensor.itemsize

    if second is None or first.numel() == 0 or second.numel() == 0:
        return False
    return first.data_ptr() < end(second) and second.data_ptr() < end(first)


def _combine_args(
    link: Link, y: torch.Tensor, route: Route, weights: torch.Tensor | None
) -> _core.CombineArgs:
    arena, arrivals = link.arena, route.arrivals.shape[0]
    args = _core.CombineArgs()
    args.layout = LAYOUTS[route.layout]
    args.weighted = weights is not None
    args.tokens = route.tokens
    args.plan = route.plan.data_ptr()
    args.arrivals = route.arrivals.data_ptr()
    args.weights = pointer(weights)
    args.rows = rows = arena.table.locate(y)
    staged = route.layout == "expert" or not rows.visible
    arena.reserve_scratch(link.settings.scratch_bytes(arrivals, staged=staged))
    args.notes = arena.scratch_at(0)
    args.staging = arena.scratch_at(link.settings.notes_bytes(arrivals))
    return args
