"""The layer in a scale model of a node, with ranks that share one GPU.

Such ranks have no slow link between them, and a busy one borrows the SMs of the idle. So here each
rank's grids keep to an eighth of an H100, and its transfers to an eighth of NVLink's rate.
"""

import dataclasses
import functools
import statistics
from typing import Any

import torch
from torch import Tensor

import ep
from ep._core import Direction
from ep.bench import layer
from ep.bench.balance import over_mean
from ep.bench.bench import VARIANTS, Bench, Report, each_variant
from ep.bench.experts_alone import ExpertsAlone
from ep.gemm import casts, ffn
from ep.gemm.activations import Activation
from ep.moe.operands import groups_of, in_fp8
from ep.testing import machine, timing
from ep.testing.gloo import gather
from ep.testing.workload import Workload

SMS = 16
LINK_RATE = 55e9  # bytes a second
SKEWS = (None, 0.7, 1.4)


def measure_scale_model(bench: Bench, replicas: int) -> None:
    workload, exchange = bench.workload, bench.exchange
    if len(set(bench.group._nodes)) > 1:
        raise ep.InputError("the scale model is of one node; run it with all ranks on one")
    needed = 2 * workload.layer_bytes(bench.group.size)
    if bench.skip("the scale model", machine.shortage(bench.group, needed)):
        return
    experts, rows, balanced = _modelled_layer(workload, exchange), [], []
    skews = SKEWS[: 1 if workload.recording else None]
    routings = [dataclasses.replace(workload, skew=skew) for skew in skews]
    for routing in routings:
        rows.append(_measure(dataclasses.replace(bench, workload=routing), experts))
    if replicas:
        if not workload.recording:  # whose layers differ anyway
            routings.append(dataclasses.replace(routings[-1], skew_moves=True))
        with workload.exchange(bench.group, num_sms=exchange.num_sms, replicas=replicas) as other:
            experts = _modelled_layer(workload, other)
            for routing in routings:
                own = dataclasses.replace(bench, workload=routing, exchange=other)
                balanced.append(_measure_balanced(own, experts, rows[0]))
    bench.report["scale_model"] = {
        "sms": exchange.num_sms,
        "link_bytes_per_second": LINK_RATE,
        "routings": rows,
        "replicas": replicas,
        "with_replicas": balanced,
        "error": max(row["error"] for row in rows + balanced),
        "tolerance": workload.tolerance,
    }


def _modelled_layer(workload: Workload, exchange: ep.Exchange) -> ep.Experts:
    communicator = exchange._communicator
    communicator.has_links, communicator.link_rate = True, LINK_RATE
    communicator.gemm_sms = exchange.num_sms
    experts = workload.experts(exchange)
    experts.engine = "wgmma" if exchange.group.device.type == "cuda" else None  # keeps to its SMs
    return experts


def _measure_layer(bench: Bench, experts: ep.Experts) -> Report:
    name = bench.workload.summary()["routing"]
    bench.step(f"the scale model, routing {name}")

    def forward(variant: int) -> Tensor:
        out: Tensor = experts(*bench.inputs[variant])
        return out

    def busiest(variant: int) -> float:
        forward(variant)
        return max(over_mean(experts.rank_load.tolist()))

    step = functools.partial(layer.both_passes, bench, experts, experts)
    return {
        "routing": name,
        "busiest_over_mean": statistics.mean(each_variant(busiest)),
        "microseconds": {"forward": bench.time(forward) * 1e6, "backward": bench.time(step) * 1e6},
        "error": layer.forward_error(bench, forward),
    }


def _measure_balanced(bench: Bench, experts: ep.Experts, base: Report) -> Report:
    row = _measure_layer(bench, experts)
    ratios = {part: time / base["microseconds"][part] for part, time in row["microseconds"].items()}
    return row | {"over_first_routing": ratios}


def _measure(bench: Bench, experts: ep.Experts) -> Report:
    row, step = (
        _measure_layer(bench, experts),
        functools.partial(layer.both_passes, bench, experts, experts),
    )
    kept = {"kept": layer.kept_bytes(bench, experts)}
    experts.recompute_dispatch = True
    seconds, kept["recomputing"] = (
        {"recomputing": bench.time(step)},
        layer.kept_bytes(bench, experts),
    )
    experts.recompute_dispatch = False
    seconds |= _experts_alone(bench, experts)
    row["microseconds"] |= {part: time * 1e6 for part, time in seconds.items()}
    return row | {"kept_bytes": kept, "bytes_per_second": _link_rate(bench)}


def _experts_alone(bench: Bench, experts: ep.Experts) -> dict[str, float]:
    """The bare GEMMs of all ranks at once, on rows that are in place and in expert layout."""
    exchange, activation = bench.exchange, Activation(bench.workload.model.activation)
    up, down = experts._projection(0), experts._projection(1)
    network = ffn.Network(up.weights, down.weights, activation, up.bias, down.bias)
    batches = each_variant(lambda variant: exchange.dispatch(*bench.inputs[variant]))
    groups = [groups_of(exchange._layer, b.route.plan, b.route.host_counts) for b in batches]
    inner = torch.randn(max(len(b.x) for b in batches), experts.intermediate).to(batches[0].x)
    rows, recipe = [batch.x for batch in batches], None
    if experts.precision:
        recipe = in_fp8(experts, static=False).recipe(exchange._layer)
        assert recipe is not None
        rows = [casts.cast_to_packed(*pair, recipe.fp8) for pair in zip(rows, groups, strict=True)]

    def run(with_backward: bool, variant: int) -> None:
        x, y = rows[variant], torch.empty_like(batches[variant].x)
        alone = ExpertsAlone(network, groups[variant], recipe, experts.engine, exchange.num_sms)
        if with_backward:
            alone.both_passes(x, x if recipe else y, y, inner[: len(x)])
        else:
            alone.forward(x, y)

    return {
        "forward_alone": bench.time(functools.partial(run, False)),
        "backward_alone": bench.time(functools.partial(run, True)),
    }


def _link_rate(bench: Bench) -> float:
    """The highest of any rank, in a dispatch or a combine that has no GEMM beside it."""
    exchange, own = bench.exchange, bench.exchange._layer

    def rates(variant: int) -> list[float]:
        sent: Any = *bench.inputs[variant], None, "indexed", 1, False, None, None, 0
        *_, index, plan, arrivals, tie, counts = own.dispatch(*sent)
        tables = groups_of(own, plan, counts).offsets, arrivals, index
        size = int((arrivals[:, -1] != exchange.group.rank).sum()) * bench.workload.row_bytes
        rows, directions = own.rows(len(index)), (Direction.DISPATCH, Direction.COMBINE)
        transfers = (own.transfer(direction, tables, rows) for direction in directions)
        found = [size / timing.elapsed(bench.device, transfer.run) for transfer in transfers]
        own.combine((plan, arrivals, tie, "indexed", False), None, ends_overlap=True)
        return found

    by_direction = zip(*map(rates, range(VARIANTS)), strict=True)
    return float(max(gather(max(map(statistics.median, by_direction)))))
