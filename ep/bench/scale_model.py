"""The layer in a scale model of a node, with ranks that share one GPU.

Such ranks have no slow link between them, and a busy one borrows the SMs of the idle. So here each
rank's grids keep to an eighth of an H100, and its transfers to an eighth of NVLink's rate.
"""

import dataclasses
import functools
import statistics
from typing import Any

import torch

import ep
from ep._core import Direction
from ep.bench import layer
from ep.bench.bench import VARIANTS, Bench, Report, each_variant
from ep.bench.experts_alone import ExpertsAlone
from ep.gemm import casts, ffn
from ep.gemm.activations import Activation
from ep.moe.operands import groups_of, in_fp8
from ep.testing import machine, timing
from ep.testing.gloo import gather

SMS = 16
LINK_RATE = 55e9  # bytes a second
SKEWS = (None, 0.7, 1.4)


def measure_scale_model(bench: Bench) -> None:
    workload, exchange = bench.workload, bench.exchange
    if len(set(bench.group._nodes)) > 1:
        raise ep.InputError("the scale model is of one node; run it with all ranks on one")
    needed = 2 * workload.layer_bytes(bench.group.size)
    if bench.skip("the scale model", machine.shortage(bench.group, needed)):
        return
    communicator = exchange._communicator
    communicator.has_links, communicator.link_rate = True, LINK_RATE
    communicator.gemm_sms = exchange.num_sms
    experts = workload.experts(exchange)
    experts.engine = "wgmma" if bench.device.type == "cuda" else None  # which keeps to its SMs
    rows = []
    for skew in SKEWS[: 1 if workload.recording else None]:
        own = dataclasses.replace(bench, workload=dataclasses.replace(workload, skew=skew))
        rows.append(_measure(own, experts))
    bench.report["scale_model"] = {
        "sms": exchange.num_sms,
        "link_bytes_per_second": LINK_RATE,
        "routings": rows,
        "error": max(row["error"] for row in rows),
        "tolerance": workload.tolerance,
    }


def _measure(bench: Bench, experts: ep.Experts) -> Report:
    name = bench.workload.summary()["routing"]
    bench.step(f"the scale model, routing {name}")
    loads = torch.tensor(gather([len(bench.exchange.dispatch(*each).x) for each in bench.inputs]))
    step = functools.partial(layer.both_passes, bench, experts, experts)
    seconds = {"forward": bench.time(lambda variant: experts(*bench.inputs[variant]))}
    seconds["backward"] = bench.time(step)
    kept = {"kept": layer.kept_bytes(bench, experts)}
    experts.recompute_dispatch = True
    seconds["recomputing"], kept["recomputing"] = bench.time(step), layer.kept_bytes(bench, experts)
    experts.recompute_dispatch = False
    seconds |= _experts_alone(bench, experts)
    return {
        "routing": name,
        "busiest_over_mean": float((loads.amax(0) / loads.double().mean(0)).mean()),
        "microseconds": {part: time * 1e6 for part, time in seconds.items()},
        "kept_bytes": kept,
        "bytes_per_second": _link_rate(bench),
        "error": layer.forward_error(bench, lambda variant: experts(*bench.inputs[variant])),
    }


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
