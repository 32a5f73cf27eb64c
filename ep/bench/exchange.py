"""ep's own dispatch and combine, forward and backward."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import ep
from ep.bench.bench import Bench, Output, each_variant, scale_rows
from ep.exchange.fp8 import native_dtype
from ep.testing.gloo import gather
from ep.testing.layers import relative_error

_FP8_TOLERANCE = 2**-4  # half a step of three mantissa bits
_SIDE = 4096  # of the GEMM that a dispatch overlaps
_Pass = Callable[[], tuple[Tensor, ...]]


def _round_trip(
    bench: Bench, dispatch: Callable[[int], Any], outputs: list[Output]
) -> Callable[[int], Tensor]:
    return lambda v: bench.combine(outputs[v]._replace(route=dispatch(v).route))


def measure_calls(bench: Bench, layout: str) -> None:
    floor, dispatch, exact = bench.floor(layout), bench.dispatcher(layout), bench.exchange.exact
    ordinary = [bench.run_experts(batch) for batch in each_variant(bench.as_timed(dispatch))]
    visible = bench.visible(ordinary)

    def combine(outputs: list[Output]) -> Callable[[int], Tensor]:
        return lambda variant: bench.combine(outputs[variant])

    calls = {
        "dispatch": dispatch,
        "combine from empty()": combine(visible),
        "combine": combine(ordinary),
        "round trip from empty()": _round_trip(bench, dispatch, visible),
        "round trip": _round_trip(bench, dispatch, ordinary),
    }
    for name, call in calls.items():
        if name.startswith("combine") or not exact:
            bench.step(f"{name} in {layout} layout")
            seconds = bench.time(call, static=bench.static)
            error = bench.error(bench.as_timed(combine(visible) if call is dispatch else call))
            floors = 2 if name.startswith("round trip") else 1
            bench.record(
                ("ep", layout, "exact " * exact + name), seconds, floors * floor, error, call
            )


def measure_masks(bench: Bench) -> None:
    """What `on_failure="mask"` costs a round trip while nobody has failed."""
    exchange, ratios = bench.exchange, {}
    settings: Any = {"num_sms": exchange.num_sms, "max_tokens": exchange.max_tokens}
    with bench.workload.exchange(bench.group, **settings, on_failure="mask") as masking:
        for layout in ("rank", "expert"):
            plain = _measure_round_trip(bench, layout, "round trip, without masks")
            other = dataclasses.replace(bench, exchange=masking)
            ratios[layout] = _measure_round_trip(other, layout, "round trip, with masks") / plain
    bench.report["masks"] = ratios


def _measure_round_trip(bench: Bench, layout: str, name: str) -> float:
    bench.step(f"{name}, in {layout} layout")
    dispatch = bench.dispatcher(layout)
    outputs = [bench.run_experts(batch) for batch in each_variant(bench.as_timed(dispatch))]
    call = _round_trip(bench, dispatch, outputs)
    seconds, error = bench.time(call, static=bench.static), bench.error(bench.as_timed(call))
    bench.record(("ep", layout, name), seconds, 2 * bench.floor(layout), error, call)
    return seconds


def measure_fp8(bench: Bench) -> None:
    if not bench.skip("FP8", None if native_dtype(bench.device) else "this GPU has none"):
        for layout in ("rank", "expert"):
            for scale_layout in ("row", "column"):
                _measure_fp8(bench, layout, ep.FP8(scale_layout=scale_layout))


def _measure_fp8(bench: Bench, layout: str, format: ep.FP8) -> None:
    bench.step(f"FP8 dispatch in {layout} layout")
    hidden, dispatch = bench.workload.model.hidden, bench.dispatcher(layout, quantize=format)
    row_bytes = hidden + 4 * -(-hidden // format.block)
    bench.record(
        ("ep", layout, f"FP8 dispatch, scales by {format.scale_layout}"),
        bench.time(dispatch, static=bench.static),
        bench.floor(layout, row_bytes),
        bench.error(lambda v: bench.combine(bench.run_experts(bench.as_timed(dispatch)(v)))),
        dispatch,
        row_bytes=row_bytes,
        tolerance=_FP8_TOLERANCE,
    )


def measure_overlap(bench: Bench) -> None:
    """How much of a dispatch hides behind a GEMM that lasts twice as long and is independent."""
    if bench.skip("overlap", "the CPU has no streams" if bench.device.type == "cpu" else None):
        return
    bench.step("a dispatch beside a GEMM")
    dispatch, start = bench.dispatcher("rank"), bench.dispatcher("rank", async_op=True)
    weights = left = torch.randn(_SIDE, _SIDE, device=bench.device, dtype=bench.workload.dtype)

    def gemm(_: int) -> Tensor:
        return left @ weights.T

    def together(variant: int) -> Any:
        pending = start(variant)
        gemm(variant)
        return pending.wait()

    alone = bench.time(dispatch, static=bench.static)
    rows = max(round(_SIDE * 2 * alone / bench.time(gemm) / 128), 1) * 128
    left = torch.randn(rows, _SIDE, device=bench.device, dtype=weights.dtype)
    times = {"dispatch": alone * 1e6}
    calls = {"gemm": gemm, "in_turn": lambda v: (dispatch(v), gemm(v)), "together": together}
    times |= {name: bench.time(call, static=bench.static) * 1e6 for name, call in calls.items()}
    hidden = (times["dispatch"] + times["gemm"] - times["together"]) / times["dispatch"]
    bench.report["overlap"] = times | {"hidden": hidden, "gemm_rows": rows}
    bench.record(
        ("ep", "rank", "dispatch with async_op, then wait()"),
        bench.time(lambda variant: start(variant).wait(), static=bench.static),
        bench.floor("rank"),
        bench.error(lambda variant: bench.combine(bench.run_experts(together(variant)))),
        together,
    )


def measure_backward(bench: Bench) -> None:
    """Through autograd."""
    for layout in ("rank", "expert"):
        for weighted in (False, True):
            _dispatch_backward(bench, layout, weighted)
    for layout, weighted in (("rank", False), ("expert", False), ("expert", True)):
        _combine_backward(bench, layout, weighted)


def _dispatch_backward(bench: Bench, layout: str, weighted: bool) -> None:
    """The rows' gradient is the stand-in experts' output, so `x` gets what combine would give."""

    def prepare(variant: int) -> _Pass:
        x, ids, weights = bench.inputs[variant]
        y, route, factors = bench.run_experts(
            bench.exchange.dispatch(x, ids, weights, layout=layout)
        )
        given = [
            bench.exchange.empty(route).copy_(y if factors is None else scale_rows(y, factors))
        ]
        inputs = [tensor.detach().requires_grad_() for tensor in (x, weights)[: 1 + weighted]]
        with torch.enable_grad():
            batch = bench.exchange.dispatch(inputs[0], ids, *inputs[1:], layout=layout)
        outputs = [batch.x] if batch.weights is None else [batch.x, batch.weights]
        given += (tensor.detach() for tensor in outputs[1:])
        return lambda: torch.autograd.grad(outputs, inputs, given, retain_graph=True)

    passes = each_variant(prepare)
    error = bench.error(lambda variant: passes[variant]()[0])
    if weighted:
        _, ids, weights = bench.inputs[0]
        error = max(error, _worst(passes[0]()[1], weights * (ids >= 0)))
    name = "dispatch's backward from empty()" + ", weights" * weighted
    _record(bench, layout, name, passes, bench.floor(layout), error)


def _combine_backward(bench: Bench, layout: str, weighted: bool) -> None:
    """The result's gradient is `x`, so `y` gets what dispatch would give, times the weights."""
    batches: list[Any] = [
        bench.exchange.dispatch(*inputs, layout=layout) for inputs in bench.inputs
    ]

    def prepare(variant: int) -> _Pass:
        batch = batches[variant]
        inputs = [t.detach().requires_grad_() for t in (batch.x, batch.weights)[: 1 + weighted]]
        with torch.enable_grad():
            out = bench.combine(Output(inputs[0], batch.route, inputs[1] if weighted else None))
        return lambda: torch.autograd.grad(out, inputs, bench.inputs[variant].x, retain_graph=True)

    def proof(variant: int) -> Tensor:
        output = bench.run_experts(batches[variant], passes[variant]()[0])
        return bench.combine(output._replace(weights=None) if weighted else output)

    passes = each_variant(prepare)
    error = bench.error(proof)
    if weighted:
        squares = torch.linalg.vector_norm(batches[0].x, dim=1, dtype=torch.float32) ** 2
        error = max(error, _worst(passes[0]()[1], squares))
    floor = bench.floor(layout, bench.workload.row_bytes * (1 + weighted))  # weights need y read
    _record(bench, layout, "combine's backward" + ", weights" * weighted, passes, floor, error)


def _record(
    bench: Bench, layout: str, name: str, passes: list[_Pass], floor: float, error: float
) -> None:
    bench.step(f"{name} in {layout} layout")
    seconds = bench.time(backward := lambda variant: passes[variant]())
    bench.record(("ep", layout, name), seconds, floor, error, backward)


def _worst(found: Tensor, expected: Tensor) -> float:
    return max(gather(relative_error(found.reshape(-1, 1), expected.reshape(-1, 1))))
