"""What the ranks run on, and how to time work on it."""

import os
import platform
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch

import ep
from ep.cli.gloo import barrier, gather
from ep.comm.devices import device_identity
from ep.comm.nodes import machine_identity

_Result = TypeVar("_Result")
CALLS = 10
SAMPLES = 5
_SLOW_CALL = 0.2  # seconds; calls this long are timed one to a sample, three times
_VERY_SLOW_CALL = 5.0  # and these once
_CPU_CACHE_BYTES = 32 << 20
_AMD_CACHE_BYTES = 256 << 20  # torch reports the L2 alone


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = (line.split(":")[1].strip() for line in lines if line.startswith("model name"))
    return f"{next(models, platform.machine())}, {os.cpu_count()} cores"


def first_ranks_of_devices(group: ep.Group) -> list[int]:
    identities = gather(device_identity(group.device))
    return [rank for rank, own in enumerate(identities) if identities.index(own) == rank]


def cache_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        return _CPU_CACHE_BYTES
    own = int(torch.cuda.get_device_properties(device).L2_cache_size)
    return max(own, _AMD_CACHE_BYTES) if torch.version.hip else own


def own_free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.mem_get_info(device)[0])
    lines = Path("/proc/meminfo").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith("MemAvail"))


def free_bytes(group: ep.Group) -> int:
    """Over all the devices in use. Collective, and the same on all ranks."""
    return int(min(gather(own_free_bytes(group.device)))) * len(first_ranks_of_devices(group))


def summary(exchange: ep.Exchange) -> dict[str, Any]:
    group = exchange.group
    return {
        "ranks": group.size,
        "nodes": len(set(group._nodes)),
        "machines": len(set(gather(machine_identity()))),
        "network": group._network and f"{group._network.provider} on {group._network.interface}",
        "device": group.device.type,
        "device_name": device_name(group.device),
        "devices": len(first_ranks_of_devices(group)),
        "num_sms": exchange.num_sms,
        "kernel": str(exchange._kernel),
        "ep": ep.__version__,
        "torch": str(torch.__version__),
    }


def describe(machine: dict[str, Any]) -> str:
    unit = "threads" if machine["device"] == "cpu" else "multiprocessors"
    text = "{ranks} ranks on {devices} x {device_name}; {unit} a rank: {num_sms}; kernel: {kernel}"
    if machine["nodes"] > 1:
        text += "\n{nodes} nodes" + (" of one machine" if machine["machines"] == 1 else "")
        text += ", joined by libfabric's {network}"
    return text.format(unit=unit, **machine)


def elapsed(device: torch.device, work: Callable[[], object]) -> float:
    """Seconds, on the device's own clock."""
    if device.type == "cpu":
        began = time.perf_counter()
        work()
        return time.perf_counter() - began
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    work()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3


def time_calls(device: torch.device, call: Callable[[int], object]) -> float:
    """Seconds a call: ten back to back, the slowest rank, the median of five. Collective.

    `call` gets a running number, with which it can vary its inputs.
    """

    def sample(calls: int, lead_in: bool) -> float:
        def work() -> None:
            for number in range(calls):
                call(number)

        synchronize(device)
        barrier()
        if lead_in:
            call(calls)  # lines the ranks up more closely than the barrier does
        return float(max(gather(elapsed(device, work)))) / calls

    first, second = sample(1, lead_in=False), sample(1, lead_in=False)
    if min(first, second) > _VERY_SLOW_CALL:
        return second
    if second > _SLOW_CALL and sample(1, lead_in=False) > _SLOW_CALL:
        return statistics.median(sample(1, lead_in=False) for _ in range(3))
    sample(CALLS, lead_in=True)
    return statistics.median(sample(CALLS, lead_in=True) for _ in range(SAMPLES))


def time_captured(device: torch.device, call: Callable[[int], object]) -> float:
    """The same for static calls, which a GPU runs from a graph."""
    if device.type == "cpu":
        return time_calls(device, call)

    def work() -> None:
        for number in range(CALLS):
            call(number)

    graph, _ = capture(work)
    return time_calls(device, lambda _: graph.replay()) / CALLS


def capture(work: Callable[[], _Result]) -> tuple[torch.cuda.CUDAGraph, _Result]:
    """The result is valid once the graph has been replayed."""
    work()  # libraries set themselves up on first use, which cannot be captured
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = work()
    return graph, result
