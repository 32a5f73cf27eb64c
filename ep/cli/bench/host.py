"""How long an eager static call keeps the host, which bounds the rate of uncaptured decoding."""

import functools
import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

from ep.cli import machine
from ep.cli.bench.bench import Bench
from ep.cli.gloo import gather

_TOKENS = 8
_CALLS = 50  # few enough for the device's queue to take them all


def _host_seconds(device: torch.device, call: Callable[[], object]) -> float:
    def sample() -> float:
        machine.synchronize(device)
        dist.barrier()
        began = time.perf_counter()
        for _ in range(_CALLS):
            call()
        return float(max(gather(time.perf_counter() - began))) / _CALLS

    sample()
    return statistics.median(sample() for _ in range(machine.SAMPLES))


def measure_host_time(bench: Bench) -> None:
    exchange, device = bench.exchange, bench.group.device
    if device.type == "cpu":
        bench.skipped["host time"] = "on the CPU the host does the whole call"
        return
    bench.step("the host's time")
    x, ids, weights = (tensor[:_TOKENS] for tensor in bench.inputs[0])
    dispatch = functools.partial(exchange.dispatch, x, ids, weights, static=True, max_tokens=len(x))
    times = {}
    for mode, grad in (("", False), (" in grad mode", True)):
        with torch.set_grad_enabled(grad):
            batch = dispatch()
            combine = functools.partial(
                exchange.combine, batch.x, batch.route, weights=batch.weights
            )
            times[f"dispatch{mode}"] = _host_seconds(device, dispatch) * 1e6
            times[f"combine{mode}"] = _host_seconds(device, combine) * 1e6
    exchange.check()
    bench.findings["host_microseconds"] = times
