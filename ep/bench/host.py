"""What eager calls cost the host, and what the router costs the device."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import ep
from ep.bench.bench import VARIANTS, Bench
from ep.testing import timing
from ep.testing.gloo import gather
from ep.testing.layers import relative_error
from ep.testing.models import MODELS, Model
from ep.testing.workload import Workload

# So little work that the device is never what a call waits for.
WORKLOAD = Workload(Model(hidden=256, intermediate=128, experts=64, top_k=8), 8, name="tiny")
CALLS = 200
UNIT, BACKWARD = "Linear, SiLU, Linear", " with backward"
ROUTER_MODEL = "qwen3-30b"


def measure_host(bench: Bench) -> None:
    bench.step("the host's time")
    exchange, workload, (x, ids, weights) = bench.exchange, bench.workload, bench.inputs[0]
    exchange._communicator.has_links = True  # the host's work as on several GPUs
    torch.manual_seed(0)
    moe = ep.MoE(exchange, workload.model.intermediate)
    moe.experts = workload.experts(exchange)
    sizes = workload.model.hidden, workload.model.intermediate
    unit = nn.Sequential(nn.Linear(*sizes), nn.SiLU(), nn.Linear(*sizes[::-1])).to(x)
    tracked, router = x.detach().requires_grad_(), moe.router

    def round_trip(_: int) -> Tensor:
        batch = exchange.dispatch(x, ids, weights)
        return exchange.combine(batch.x, batch.route, weights=batch.weights)

    calls: dict[str, Callable[[int], Any]] = {
        UNIT: lambda _: unit(x),
        "dispatch and combine": round_trip,
        "Router": lambda _: router(x),
        "MoE": lambda _: moe(x),
        "MoE, static": lambda _: moe(x, static=True),
        UNIT + BACKWARD: lambda _: unit(tracked).backward(x),
        "MoE" + BACKWARD: lambda _: moe(tracked).backward(x),
    }

    def sample(name: str) -> float:
        with torch.set_grad_enabled(name.endswith(BACKWARD)):
            return timing.sample_on_ranks(bench.device, calls[name], CALLS, wall=True) * 1e6

    with torch.enable_grad():  # cuBLAS warns if it is the first to run on autograd's thread
        (tracked * 2).backward(x)
    samplers = [partial(sample, name) for name in calls]
    timing.in_turns(samplers, rounds=1)  # warms up
    times = dict(zip(calls, timing.in_turns(samplers), strict=True))
    units = {name: times[UNIT + BACKWARD * name.endswith(BACKWARD)] for name in calls}

    layer = workload.reference(x, *router(x))
    errors = [relative_error(round_trip(0), x)]  # a token's weights add up to 1
    errors += (relative_error(calls[name](0), layer) for name in ("MoE", "MoE, static"))
    exchange.check()
    bench.report["host"] = {
        "microseconds": times,
        "units": {name: times[name] / units[name] for name in calls},
        "error": max(gather(max(errors))),
        "tolerance": workload.tolerance,
        "router_microseconds": _router_on_device(bench) if bench.device.type == "cuda" else {},
    }


def _router_on_device(bench: Bench) -> dict[str, float]:
    bench.step("the router on the device")
    workload = dataclasses.replace(bench.workload, model=MODELS[ROUTER_MODEL])

    def microseconds(tokens: int, graph: bool) -> float:
        inputs = dataclasses.replace(workload, tokens=tokens).inputs
        batches = [inputs(bench.group, variant).x for variant in range(VARIANTS)]
        return bench.time(lambda variant: router(batches[variant]), static=graph) * 1e6

    with workload.exchange(bench.group, num_sms=bench.exchange.num_sms) as exchange:
        router = ep.Router(exchange)
        return {
            f"{tokens:,} tokens{' in a graph' * graph}": microseconds(tokens, graph)
            for tokens, graph in ((8, True), (128, True), (4096, False), (4096, True))
        }
