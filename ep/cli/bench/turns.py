"""Times contenders on one rank, in turns, so that a device that heats up favours none of them."""

import functools
import statistics
from collections.abc import Callable

import torch

from ep.cli import machine

_SLOW_CALL = 0.05  # seconds; calls this long are timed one to a sample


def captured(call: Callable[[int], object], calls: int) -> Callable[[], object]:
    """Gives the replay of a graph. The warm-up is on the same stream, which has its workspace."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        _repeat(call, calls)
    with torch.cuda.graph(graph, stream=stream):
        _repeat(call, calls)
    return graph.replay


def time_in_turns(
    device: torch.device, contenders: list[Callable[[int], object]], *, graphs: bool
) -> list[float]:
    """Seconds a call: ten back to back, the median of five rounds. All have run once before."""
    slowest = max(machine.elapsed(device, functools.partial(call, 0)) for call in contenders)
    calls, rounds = (machine.CALLS, machine.SAMPLES)
    if device.type == "cpu" and slowest > _SLOW_CALL:
        calls, rounds = 1, 3
    works = [
        captured(call, calls) if graphs else functools.partial(_repeat, call, calls)
        for call in contenders
    ]
    samples: list[list[float]] = [[] for _ in works]
    for number in range(rounds):
        first = number * len(works) // rounds
        for place in (*range(first, len(works)), *range(first)):
            if device.type == "cuda":
                works[place]()  # the clock then starts on a busy device, with the host ahead
            samples[place].append(machine.elapsed(device, works[place]) / calls)
    return [statistics.median(times) for times in samples]


def _repeat(call: Callable[[int], object], calls: int) -> None:
    for number in range(calls):
        call(number)
