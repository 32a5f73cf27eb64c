"""How much of a dispatch hides behind a GEMM that does not depend on it."""

import torch

import ep
from ep.cli.bench.bench import Bench

_SIDE = 4096
_GEMM_TO_DISPATCH = 2  # the GEMM lasts about this many dispatches


def measure_overlap(bench: Bench) -> None:
    exchange, device, dtype = bench.exchange, bench.group.device, bench.workload.dtype
    if device.type == "cpu":
        bench.skipped["overlap"] = "the CPU has no streams"
        return
    bench.step("a dispatch beside a GEMM")
    options = bench.options("rank")
    weights = left = torch.randn(_SIDE, _SIDE, device=device, dtype=dtype)

    def gemm(_: int) -> torch.Tensor:
        return left @ weights.T

    def dispatch(variant: int) -> object:
        return exchange.dispatch(*bench.inputs[variant], **options)

    def in_turn(variant: int) -> object:
        return dispatch(variant), gemm(variant)

    def together(variant: int) -> ep.Batch:
        pending = exchange.dispatch(*bench.inputs[variant], async_op=True, **options)
        gemm(variant)
        return pending.wait()

    alone = bench.time(dispatch, static=bench.static)
    rows = _SIDE * _GEMM_TO_DISPATCH * alone / bench.time(gemm)
    left = torch.randn(max(round(rows / 128), 1) * 128, _SIDE, device=device, dtype=dtype)
    times = {"dispatch": alone * 1e6}
    for call in (gemm, in_turn, together):
        times[call.__name__] = bench.time(call, static=bench.static) * 1e6
    hidden = (times["dispatch"] + times["gemm"] - times["together"]) / times["dispatch"]
    bench.findings["overlap"] = times | {"hidden": hidden, "gemm_rows": len(left)}
    bench.record(
        ("ep", "rank", "dispatch with async_op, then wait()"),
        seconds=bench.time(
            lambda v: exchange.dispatch(*bench.inputs[v], async_op=True, **options).wait(),
            static=bench.static,
        ),
        floor=bench.floor("rank"),
        error=bench.error(lambda variant: bench.combine(bench.run_experts(together(variant)))),
        crossing_rows=bench.counted_rows(together),
    )
