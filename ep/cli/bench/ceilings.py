"""The machine's own rates, measured in the same run, from which the floors follow."""

from collections.abc import Callable

import torch

import ep
from ep._base.torch_private import has_cpu_kernels
from ep.cli import machine


def _best_rate(group: ep.Group, amount: float, work: Callable[[], object]) -> float:
    """The better of all ranks at once and one rank for each device, so that floors stay low."""
    rates = []
    for ranks in (list(range(group.size)), machine.first_ranks_of_devices(group)):
        own_part = work if group.rank in ranks else lambda: None
        seconds = machine.time_calls(group.device, lambda _, part=own_part: part())  # type: ignore[misc]
        rates.append(len(ranks) * amount / seconds)
    return max(rates)


def copy_rate(group: ep.Group) -> float:
    """Bytes read plus bytes written, a second, on buffers far larger than any cache."""
    size = 1 << (30 if group.device.type == "cuda" else 27)
    source = torch.rand(size // 4, device=group.device)
    target = torch.empty_like(source)
    return _best_rate(group, 2 * size, lambda: target.copy_(source))


def arithmetic_rate(group: ep.Group, dtype: torch.dtype) -> float:
    """FLOP a second in one large product, in the type that the experts multiply in."""
    on_cpu = group.device.type == "cpu"
    side = 1024 if on_cpu else 8192
    matrix = torch.randn(side, side, device=group.device)
    if not on_cpu or has_cpu_kernels(dtype):
        matrix = matrix.to(dtype)
    return _best_rate(group, 2 * side**3, lambda: matrix @ matrix.T)
