"""Times a product as a model meets it: with cold caches, and without waiting for the host."""

import dataclasses
import functools
import math
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ep._base.errors import Error
from ep.cli import machine
from ep.gemm.problems import Gemm

_SAMPLE_SECONDS = 0.1
_LEAD_IN = 8  # reads that keep the GPU busy while the host starts the graph


class Method(NamedTuple):
    warmup: int
    repeats: int | None
    graph: bool


def time_product(
    bind: Callable[[Gemm], Callable[[], object]], product: Gemm, moved: int, method: Method
) -> tuple[float, int]:
    """The median seconds of a call that moves `moved` bytes, and the calls in a sample.

    The calls go round enough copies of the operands that none finds its own in the cache.
    """
    device = product.out.device
    cache = machine.cache_bytes(device)
    first = bind(product)
    first()  # compiles, and makes the plans that a capture could not
    repeats = method.repeats or _affordable_repeats(device, first)
    copies = min(repeats, math.ceil(2 * cache / moved))
    calls = [first, *(bind(_copy(product)) for _ in range(copies - 1))]
    for call in calls[1:]:
        call()

    def work(times: int) -> None:
        for number in range(times):
            calls[number % copies]()

    sample: Callable[[], object] = functools.partial(work, repeats)
    replayed = device.type == "cuda" and method.graph
    if replayed:
        try:
            sample = machine.capture(sample)[0].replay
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise Error(f"the product cannot be captured; try --no-graph: {error}") from error
        sample()  # the first replay uploads the graph
    work(method.warmup)

    others = torch.zeros(2 * cache // 4, dtype=torch.float32, device=device)
    seconds = []
    for _ in range(machine.SAMPLES):
        others.sum()  # reading, unlike writing, leaves nothing to write back
        machine.synchronize(device)
        for _ in range(_LEAD_IN if replayed else 0):
            others.sum()
        seconds.append(machine.elapsed(device, sample))
    return statistics.median(seconds) / repeats, repeats


def _affordable_repeats(device: torch.device, call: Callable[[], object]) -> int:
    fitting = int(_SAMPLE_SECONDS / max(machine.elapsed(device, call), 1e-9))
    return min(max(fitting, 1), machine.CALLS)


def _copy(value: Any) -> Any:
    """With the same strides, so that the same plan serves."""
    if isinstance(value, Tensor):
        return value.new_empty_strided(value.shape, value.stride()).copy_(value)
    if not dataclasses.is_dataclass(value) or isinstance(value, type):
        return value
    return type(value)(*(_copy(getattr(value, field.name)) for field in dataclasses.fields(value)))
