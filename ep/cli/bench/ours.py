"""ep's own dispatch and combine."""

from collections.abc import Callable

import torch

import ep
from ep.cli.bench.bench import Answer, Bench

_FP8_TOLERANCE = 2**-4  # half a step of three mantissa bits


def measure_exchange(bench: Bench, layout: str) -> None:
    exchange, floor, options = bench.exchange, bench.floor(layout), bench.options(layout)

    def dispatch(variant: int) -> ep.Batch:
        batch: ep.Batch = exchange.dispatch(*bench.inputs[variant], **options)
        return batch

    batches = bench.each_variant(bench.as_timed(dispatch))
    ordinary = [bench.run_experts(batch) for batch in batches]
    del batches
    visible = [bench.visible(answer) for answer in ordinary]
    exchange.dispatch(*bench.inputs[0])  # not static, so the peers map the new memory

    def combine(answers: list[Answer]) -> Callable[[int], torch.Tensor]:
        return lambda variant: bench.combine(answers[variant])

    def round_trip(answers: list[Answer]) -> Callable[[int], torch.Tensor]:
        return lambda v: bench.combine(answers[v]._replace(route=dispatch(v).route))

    # Each call, how many floors it has, and the result that proves it right.
    calls = {
        "dispatch": (dispatch, 1, combine(visible)),
        "combine from empty()": (combine(visible), 1, combine(visible)),
        "combine": (combine(ordinary), 1, combine(ordinary)),
        "round trip from empty()": (round_trip(visible), 2, round_trip(visible)),
        "round trip": (round_trip(ordinary), 2, round_trip(ordinary)),
    }
    for name, (call, floors, proof) in calls.items():
        if exchange.exact and not name.startswith("combine"):
            continue
        bench.step(f"{name} in {layout} layout")
        bench.record(
            ("ep", layout, f"exact {name}" if exchange.exact else name),
            seconds=bench.time(call, static=bench.static),
            floor=floors * floor,
            error=bench.error(bench.as_timed(proof)),
            crossing_rows=bench.counted_rows(call),
        )


def measure_fp8(bench: Bench) -> None:
    if bench.exchange._link.fp8_dtype is None:
        bench.skipped["FP8"] = "this GPU has none"
        return
    for layout in ("rank", "expert"):
        for scale_layout in ("row", "column"):
            _measure_fp8(bench, layout, scale_layout)


def _measure_fp8(bench: Bench, layout: str, scale_layout: str) -> None:
    workload, format = bench.workload, ep.FP8(scale_layout=scale_layout)
    options = bench.options(layout)
    row_bytes = workload.model.hidden + 4 * -(-workload.model.hidden // format.block)
    moved = bench.group.size * workload.tokens * workload.row_bytes + bench.rows(layout) * row_bytes

    def dispatch(variant: int) -> ep.Batch:
        batch: ep.Batch = bench.exchange.dispatch(
            *bench.inputs[variant], quantize=format, **options
        )
        return batch

    bench.step(f"FP8 dispatch in {layout} layout")
    bench.record(
        ("ep", layout, f"FP8 dispatch, scales by {scale_layout}"),
        seconds=bench.time(dispatch, static=bench.static),
        floor=moved / bench.copy_rate,
        error=bench.error(lambda v: bench.combine(bench.run_experts(bench.as_timed(dispatch)(v)))),
        crossing_rows=bench.counted_rows(dispatch),
        row_bytes=row_bytes,
        tolerance=_FP8_TOLERANCE,
    )
