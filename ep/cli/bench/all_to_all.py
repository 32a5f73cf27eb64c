"""The usual hand-written exchange: sort, an all-to-all, and `index_add_` on the way back."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist

import ep
from ep.cli import machine
from ep.cli.bench.bench import Bench, Crossing, scale_rows, stand_in_factor

# Takes rows, and how many go to each rank and come from each; gives those that come.
AllToAll = Callable[[torch.Tensor, list[int], list[int]], torch.Tensor]


@dataclass
class _Sent:
    rows: torch.Tensor  # grouped by expert
    experts: torch.Tensor
    by_expert: torch.Tensor
    slots: torch.Tensor
    sent: list[int]
    received: list[int]


class HandWritten:
    """Its calls take the number of a variant. Making it is collective."""

    def __init__(self, bench: Bench, all_to_all: AllToAll) -> None:
        self._bench, self._all_to_all = bench, all_to_all
        self._top_k = bench.workload.model.top_k
        self._batches = bench.each_variant(self.dispatch)
        for batch in self._batches:
            batch.rows = scale_rows(batch.rows, stand_in_factor(batch.experts))

    def dispatch(self, variant: int) -> _Sent:
        bench, all_to_all = self._bench, self._all_to_all
        x, ids, _ = bench.inputs[variant]
        ids = ids.flatten()
        slots = ids.argsort(stable=True)[int((ids < 0).sum()) :]
        counts = torch.bincount(bench.placement[ids[slots]], minlength=bench.group.size)
        ones = [1] * bench.group.size
        sent, received = counts.tolist(), all_to_all(counts, ones, ones).tolist()
        experts, by_expert = all_to_all(ids[slots], sent, received).sort(stable=True)
        rows = all_to_all(x[slots // self._top_k], sent, received)[by_expert]
        return _Sent(rows, experts, by_expert, slots, sent, received)

    def combine(self, variant: int) -> torch.Tensor:
        x, _, weights = self._bench.inputs[variant]
        batch = self._batches[variant]
        by_source = torch.empty_like(batch.rows).index_copy_(0, batch.by_expert, batch.rows)
        rows = self._all_to_all(by_source, batch.received, batch.sent)
        weighted = rows * weights.flatten()[batch.slots, None]
        out = torch.zeros_like(x, dtype=torch.float32)
        return out.index_add_(0, batch.slots // self._top_k, weighted).to(x.dtype)

    def round_trip(self, variant: int) -> torch.Tensor:
        self.dispatch(variant)
        return self.combine(variant)


def torch_backend(group: ep.Group) -> str:
    """NCCL refuses ranks that share a GPU; gloo then goes through host memory. Collective."""
    own_devices = len(machine.first_ranks_of_devices(group)) == group.size
    return "nccl" if group.device.type == "cuda" and own_devices else "gloo"


def through_torch(comm: dist.ProcessGroup) -> AllToAll:
    on_host = dist.get_backend(comm) == "gloo"

    def all_to_all(values: torch.Tensor, sent: list[int], received: list[int]) -> torch.Tensor:
        staged = values.cpu() if on_host else values
        result = staged.new_empty((sum(received), *values.shape[1:]))
        dist.all_to_all_single(result, staged, received, sent, group=comm)
        return result.to(values.device)

    return all_to_all


def measure_all_to_all(bench: Bench) -> None:
    backend = torch_backend(bench.group)
    comm = dist.new_group(backend=backend)
    theirs = HandWritten(bench, through_torch(comm))
    error, floor = bench.error(theirs.combine), bench.floor("expert")
    crossing = bench.direct_rows("expert")
    calls = {
        "dispatch": theirs.dispatch,
        "combine": theirs.combine,
        "round trip": theirs.round_trip,
    }
    for name, call in calls.items():
        ways = 2 if name == "round trip" else 1
        bench.step(f"{name} through {backend}")
        bench.record(
            (f"torch ({backend})", "expert", name),
            seconds=bench.time(call),
            floor=ways * floor,
            error=error,
            crossing_rows=Crossing(*(ways * rows for rows in crossing)),
        )
    dist.destroy_process_group(comm)
