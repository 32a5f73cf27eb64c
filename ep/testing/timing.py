"""Times calls. All results are seconds a call, and a call gets a running number."""

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from ep.testing import gloo, machine

CALLS = 10  # in a sample, back to back
SAMPLES = 5  # of which the median counts
_SLOW_CALL = 0.2  # calls this long are timed one to a sample, three times
_VERY_SLOW_CALL = 5.0  # and these once
_SLOW_TURN = 0.05  # the same as _SLOW_CALL, for calls that take turns on the CPU
_LEAD_IN = 8  # reads that keep the GPU busy while the host starts a graph

Call = Callable[[int], object]
_Result = TypeVar("_Result")


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def repeat(call: Call, calls: int) -> None:
    for number in range(calls):
        call(number)


@functools.cache
def _capture_stream(index: int) -> torch.cuda.Stream:
    """One for all graphs, since each stream gets its own cached memory and workspaces."""
    return torch.cuda.Stream(index)


def capture(device: torch.device, work: Callable[[], _Result]) -> Callable[[], _Result]:
    """Gives a function that replays `work` from a graph. On the CPU it is `work` itself."""
    if device.type == "cpu":
        return work
    stream, graph = _capture_stream(torch.cuda.current_device()), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        work()  # libraries set themselves up for each stream, which cannot be captured
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        result = work()

    def replay() -> _Result:
        graph.replay()
        return result

    return replay


def elapsed(device: torch.device, work: Callable[[], object], *, wall: bool = False) -> float:
    """On the device's own clock, or with `wall` on the host's, until the device is done."""
    if wall or device.type == "cpu":
        began = time.perf_counter()
        work()
        synchronize(device)
        return time.perf_counter() - began
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    work()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3


def sample_on_ranks(
    device: torch.device, call: Call, calls: int, *, lead_in: bool = False, wall: bool = False
) -> float:
    """One sample, of the slowest rank. Collective."""
    synchronize(device)
    gloo.barrier()
    if lead_in:
        call(calls)  # lines the ranks up more closely than the barrier does
    return max(gloo.gather(elapsed(device, lambda: repeat(call, calls), wall=wall))) / calls


def time_calls(device: torch.device, call: Call, *, graph: bool = False) -> float:
    """On the slowest rank. With `graph`, a GPU replays them. Collective."""
    if graph and device.type == "cuda":
        replay = capture(device, lambda: repeat(call, CALLS))
        return time_calls(device, lambda _: replay()) / CALLS
    sample = functools.partial(sample_on_ranks, device, call)
    first, second = sample(1), sample(1)
    if min(first, second) > _VERY_SLOW_CALL:
        return second
    if second > _SLOW_CALL and sample(1) > _SLOW_CALL:
        return statistics.median(sample(1) for _ in range(3))
    sample(CALLS, lead_in=True)
    return statistics.median(sample(CALLS, lead_in=True) for _ in range(SAMPLES))


def in_turns(samplers: Sequence[Callable[[], float]], rounds: int | None = None) -> list[float]:
    """Each one's median. Each round starts elsewhere, so a device that heats up favours none."""
    samples: list[list[float]] = [[] for _ in samplers]
    rounds = rounds or SAMPLES
    for number in range(rounds):
        first = number * len(samplers) // rounds
        for place in (*range(first, len(samplers)), *range(first)):
            samples[place].append(samplers[place]())
    return [statistics.median(times) for times in samples]


def time_in_turns(device: torch.device, contenders: Sequence[Call], *, graph: bool) -> list[float]:
    """On this rank alone. All have run once before."""
    slowest = max((elapsed(device, functools.partial(call, 0)) for call in contenders), default=0)
    calls, rounds = (1, 3) if device.type == "cpu" and slowest > _SLOW_TURN else (CALLS, SAMPLES)

    def sample(work: Callable[[], object]) -> float:
        if device.type == "cuda":
            work()  # the clock then starts on a busy device, with the host ahead
        return elapsed(device, work) / calls

    works = [functools.partial(repeat, call, calls) for call in contenders]
    samplers = [functools.partial(sample, capture(device, w) if graph else w) for w in works]
    return in_turns(samplers, rounds)


def time_cold(device: torch.device, sample: Callable[[], object], *, is_graph: bool) -> float:
    """The seconds of a whole sample that finds nothing in the cache, on this rank alone."""
    others = torch.zeros(2 * machine.cache_bytes(device) // 4, dtype=torch.float32, device=device)

    def seconds() -> float:
        others.sum()  # reading, unlike writing, leaves nothing to write back
        synchronize(device)
        repeat(lambda _: others.sum(), _LEAD_IN * is_graph)
        return elapsed(device, sample)

    return in_turns([seconds])[0]
