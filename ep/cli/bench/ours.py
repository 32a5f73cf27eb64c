"""ep's own dispatch, combine and layer."""

from collections.abc import Callable

import torch

import ep
from ep.cli import machine
from ep.cli.bench import ceilings
from ep.cli.bench.bench import Bench, scale_rows, stand_in_factor
from ep.cli.ranks import gather
from ep.cli.workload import Inputs, relative_error

_CHECKED_TOKENS = 256  # of the layer, on each rank


def _counted_rows(bench: Bench, call: Callable[[int], object]) -> float:
    def count(variant: int) -> int:
        before = sum(bench.exchange.traffic())
        call(variant)
        return sum(bench.exchange.traffic()) - before

    return bench.mean_over_timed_calls(bench.each_variant(count))


def measure_exchange(bench: Bench, layout: str) -> None:
    exchange, floor = bench.exchange, bench.floor(layout)

    def dispatch(variant: int) -> ep.Batch:
        return exchange.dispatch(*bench.inputs[variant], layout=layout)

    def run_experts(variant: int) -> tuple[torch.Tensor, ep.Route, torch.Tensor | None]:
        batch = dispatch(variant)
        assert batch.weights is not None
        if batch.topk_idx is not None:
            return bench.scale_rank_rows(batch.x, batch.topk_idx, batch.weights), batch.route, None
        factors = stand_in_factor(bench.local_experts).repeat_interleave(batch.counts)
        return scale_rows(batch.x, factors), batch.route, batch.weights

    ordinary, routes, weights = zip(*bench.each_variant(run_experts), strict=True)
    visible = bench.each_variant(lambda v: exchange.empty(routes[v]).copy_(ordinary[v]))

    def combine(variant: int) -> torch.Tensor:
        return exchange.combine(visible[variant], routes[variant], weights=weights[variant])

    def combine_ordinary(variant: int) -> torch.Tensor:
        return exchange.combine(ordinary[variant], routes[variant], weights=weights[variant])

    def round_trip(variant: int) -> torch.Tensor:
        route = dispatch(variant).route
        return exchange.combine(visible[variant], route, weights=weights[variant])

    # Each call, how many floors it has, and the result that proves it right.
    calls = {
        "dispatch": (dispatch, 1, combine),
        "combine from empty()": (combine, 1, combine),
        "combine": (combine_ordinary, 1, combine_ordinary),
        "round trip": (round_trip, 2, round_trip),
    }
    for name, (call, floors, proof) in calls.items():
        bench.step(f"{name} in {layout} layout")
        bench.record(
            ("ep", layout, name),
            seconds=bench.time(call),
            floor=floors * floor,
            error=bench.error(proof),
            crossing_rows=_counted_rows(bench, call),
        )


def measure_layer(bench: Bench) -> None:
    """Its floor is the arithmetic or the reading of the weights, whichever takes longer."""
    workload, group = bench.workload, bench.group
    if (free := machine.free_bytes(group)) < (needed := workload.layer_bytes(group.size)):
        bench.skipped["layer"] = (
            f"it needs about {needed / 1e9:.0f} GB; {free / 1e9:.0f} GB are free"
        )
        return
    bench.step("the layer")
    operations = 2 * bench.rows("expert") * workload.model.weights_per_expert
    arithmetic = operations / ceilings.arithmetic_rate(group, workload.dtype)
    experts = workload.experts(bench.exchange)

    def layer(variant: int) -> torch.Tensor:
        return experts.forward(*bench.inputs[variant])

    seconds = bench.time(layer)
    some = slice(None, None, max(workload.tokens // _CHECKED_TOKENS, 1))
    expected = workload.reference(Inputs(*(tensor[some] for tensor in bench.inputs[0])))
    bench.record(
        ("ep", "expert", "layer"),
        seconds=seconds,
        floor=max(arithmetic, workload.weight_bytes / bench.copy_rate),
        error=max(gather(relative_error(layer(0)[some], expected))),
        crossing_rows=_counted_rows(bench, layer),
    )
