"""What eager calls cost the host, and what the router costs the device."""

import dataclasses
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import ep
from ep.cli import machine
from ep.cli.gloo import gather
from ep.cli.models import MODELS, Model
from ep.cli.workload import TOLERANCE, Inputs, Workload, relative_error

# So little work that the device is never what a call waits for.
MODEL, TOKENS = Model(hidden=256, intermediate=128, experts=64, top_k=8), 8
CALLS = 200
UNIT = "Linear, SiLU, Linear"
_BACKWARD = " with backward"
_ROUTER_MODEL = "qwen3-30b"


def _wall_seconds(device: torch.device, call: Callable[[], object]) -> float:
    machine.synchronize(device)
    dist.barrier()
    began = time.perf_counter()
    for _ in range(CALLS):
        call()
    machine.synchronize(device)
    return float(max(gather(time.perf_counter() - began))) / CALLS


def _both_passes(module: nn.Module, x: Tensor) -> Callable[[], None]:
    tracked = x.detach().requires_grad_()

    def call() -> None:
        module(tracked).backward(x)

    return call


def measure_host(
    group: ep.Group, dtype: torch.dtype, sms: int | None, step: Callable[[str], None]
) -> dict[str, Any]:
    workload = Workload("host", MODEL, TOKENS, dtype, "uniform", None)
    step("the host's time")
    with workload.exchange(group, num_sms=sms, max_tokens=TOKENS) as exchange:
        found = _eager_calls(workload, exchange)
    if group.device.type == "cuda":
        step("the router on the device")
        large = dataclasses.replace(workload, model=MODELS[_ROUTER_MODEL])
        with large.exchange(group, num_sms=sms) as exchange:
            found["router_microseconds"] = _router_on_device(large, exchange)
    return found


def _eager_calls(workload: Workload, exchange: ep.Exchange) -> dict[str, Any]:
    device, (x, ids, weights) = exchange.group.device, workload.inputs(exchange.group)
    torch.manual_seed(0)
    moe = ep.MoE(exchange, MODEL.intermediate)
    moe.experts = workload.experts(exchange)
    sizes = MODEL.hidden, MODEL.intermediate
    unit = nn.Sequential(nn.Linear(*sizes), nn.SiLU(), nn.Linear(*sizes[::-1])).to(x)

    def round_trip() -> Tensor:
        batch = exchange.dispatch(x, ids, weights)
        return exchange.combine(batch.x, batch.route, weights=batch.weights)

    calls: dict[str, Callable[[], Any]] = {
        UNIT: functools.partial(unit, x),
        "dispatch and combine": round_trip,
        "Router": functools.partial(moe.router, x),
        "MoE": functools.partial(moe, x),
        "MoE, static": functools.partial(moe, x, static=True),
        UNIT + _BACKWARD: _both_passes(unit, x),
        "MoE" + _BACKWARD: _both_passes(moe, x),
    }
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(1 + machine.SAMPLES):  # in turns, after a round that warms up
        for name, call in calls.items():
            with torch.set_grad_enabled(name.endswith(_BACKWARD)):
                samples[name].append(_wall_seconds(device, call))
    times = {name: statistics.median(each[1:]) * 1e6 for name, each in samples.items()}

    layer = workload.reference(Inputs(x, *moe.router(x)))
    errors = [relative_error(round_trip(), x.float() * weights.sum(1, keepdim=True))]
    errors += [relative_error(calls[name](), layer) for name in ("MoE", "MoE, static")]
    exchange.check()
    return {
        "microseconds": times,
        "units": {
            name: time / times[UNIT + _BACKWARD if name.endswith(_BACKWARD) else UNIT]
            for name, time in times.items()
        },
        "error": max(gather(max(errors))),
        "tolerance": TOLERANCE[workload.dtype],
    }


def _router_on_device(workload: Workload, exchange: ep.Exchange) -> dict[str, float]:
    router, group = ep.Router(exchange), exchange.group

    def microseconds(tokens: int, timer: Callable[..., float]) -> float:
        batches = [dataclasses.replace(workload, tokens=tokens).inputs(group, n) for n in range(3)]
        return timer(group.device, lambda number: router(batches[number % 3].x)) * 1e6

    return {
        "8 tokens in a graph": microseconds(8, machine.time_captured),
        "128 tokens in a graph": microseconds(128, machine.time_captured),
        "4,096 tokens": microseconds(4096, machine.time_calls),
        "4,096 tokens in a graph": microseconds(4096, machine.time_captured),
    }
