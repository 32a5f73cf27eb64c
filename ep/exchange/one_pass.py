"""The host's part of a static dispatch, which only allocates and launches.

Decoding repeats the same call, so all that follows from its shapes is worked out once.
"""

import math
from typing import Any, NamedTuple

import torch

from ep import _core
from ep._core import Cause, Verdict
from ep.exchange import request
from ep.exchange.link import Link
from ep.exchange.request import Options, Received
from ep.exchange.tensors import mark_stream

_MOST_RECIPES = 1024
# What inductor's code allocates with: half the time of torch.empty, but on the current device only.
_quick_empty = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]


class _Recipe(NamedTuple):
    args: _core.DispatchArgs
    results: list[Any]  # for each of `Received`: its sizes, strides and dtype, or None


def dispatch_in_one_pass(
    link: Link,
    x: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor | None,
    scales: torch.Tensor | None,
    options: Options,
) -> Received:
    stream, key = link.stream(static=True), (x.shape[0], weights is not None, options)
    try:
        args, results = link.recipes.get(key) or _make_recipe(link, *key)
        device = link.device
        if link.on_gpu and torch._C._cuda_getDevice() == device.index:
            made = [result and _quick_empty(*result) for result in results]
        else:
            made = [r and torch.empty_strided(*r[:2], dtype=r[2], device=device) for r in results]
        received = Received._make(made)
        _kept = (
            request.describe_rows(link, args, x, scales, options.fp8),
            request.describe_routing(args, ids, weights, received),
        )
    except Exception as error:
        link.refuse_dispatch(error, static=True)
    request.describe_buffers(args, received)
    args.own_rows = received.x.data_ptr()
    link.endpoint.dispatch(args, stream)
    mark_stream(received.plan, stream)
    return received


def _make_recipe(link: Link, tokens: int, weighted: bool, options: Options) -> _Recipe:
    layout, align, _, max_tokens, capacity, _ = options
    assert max_tokens is not None and capacity is not None
    rows, arrivals = request.row_shape(link, layout, capacity), link.settings.ranks * max_tokens
    args = _core.DispatchArgs()
    args.is_static = True
    args.layout = request.LAYOUTS[layout]
    args.room = _core.Room(align, capacity, math.prod(rows), arrivals)
    args.scratch = link.arena.static_scratch
    if tokens > max_tokens:
        args.status = Verdict.REFUSED
        args.refusal = _core.Refusal(0, Cause.TOKENS, tokens, max_tokens)
    example = request.assemble(
        request.new_buffers(link, options, rows, arrivals, weighted=weighted, visible=False),
        request.new_tables(link, tokens, layout),
        request.new_tie(link, tokens, rows),
    )
    results = [None if t is None else (tuple(t.shape), t.stride(), t.dtype) for t in example]
    if len(link.recipes) == _MOST_RECIPES:
        link.recipes.clear()
    recipe = link.recipes[tokens, weighted, options] = _Recipe(args, results)
    return recipe
