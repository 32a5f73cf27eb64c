"""The usual hand-written exchange: sort, an all-to-all, and `index_add_` on the way back."""

import ctypes
import functools
import math
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

import ep
from ep.bench.bench import Bench, each_variant, scale_rows, stand_in_factor
from ep.testing import machine, timing

# Takes rows, and how many go to each rank and come from each; gives those that come.
AllToAll = Callable[[Tensor, list[int], list[int]], Tensor]


class _Sent(NamedTuple):
    rows: Tensor  # grouped by expert
    experts: Tensor
    by_expert: Tensor
    slots: Tensor
    sent: list[int]
    received: list[int]


class HandWritten:
    """Its calls take the number of a variant. Making it is collective."""

    def __init__(self, bench: Bench, all_to_all: AllToAll) -> None:
        self._bench, self._all_to_all, self._top_k = bench, all_to_all, bench.workload.model.top_k
        self._placement = torch.tensor(bench.exchange.placement, device=bench.device)
        self._batches = each_variant(self.dispatch)
        for batch in self._batches:
            batch.rows.copy_(scale_rows(batch.rows, stand_in_factor(batch.experts)))

    def dispatch(self, variant: int) -> _Sent:
        (x, ids, _), size = self._bench.inputs[variant], self._bench.group.size
        ids = ids.flatten()
        slots = ids.argsort(stable=True)[int((ids < 0).sum()) :]
        counts = torch.bincount(self._placement[ids[slots]], minlength=size)
        sent, received = counts.tolist(), self._all_to_all(counts, [1] * size, [1] * size).tolist()
        experts, by_expert = self._all_to_all(ids[slots], sent, received).sort(stable=True)
        rows = self._all_to_all(x[slots // self._top_k], sent, received)[by_expert]
        return _Sent(rows, experts, by_expert, slots, sent, received)

    def combine(self, variant: int) -> Tensor:
        (x, _, weights), batch = self._bench.inputs[variant], self._batches[variant]
        by_source = torch.empty_like(batch.rows).index_copy_(0, batch.by_expert, batch.rows)
        rows = self._all_to_all(by_source, batch.received, batch.sent)
        weighted = rows * weights.flatten()[batch.slots, None]
        out = torch.zeros_like(x, dtype=torch.float32)
        return out.index_add_(0, batch.slots // self._top_k, weighted).to(x.dtype)

    def round_trip(self, variant: int) -> Tensor:
        self.dispatch(variant)
        return self.combine(variant)


def torch_backend(group: ep.Group) -> str:
    """NCCL refuses ranks that share a GPU; gloo then goes through host memory. Collective."""
    own_devices = len(machine.first_ranks_of_devices(group)) == group.size
    return "nccl" if group.device.type == "cuda" and own_devices else "gloo"


def through_torch(comm: Any, values: Tensor, sent: list[int], received: list[int]) -> Tensor:
    staged = values.cpu() if dist.get_backend(comm) == "gloo" else values
    result = staged.new_empty((sum(received), *values.shape[1:]))
    dist.all_to_all_single(result, staged, received, sent, group=comm)
    return result.to(values.device)


def through_mpi(
    comm: Any, through_host: bool, values: Tensor, sent: list[int], received: list[int]
) -> Tensor:
    from mpi4py import MPI

    def empty(rows: int) -> Tensor:
        shape = (rows, *values.shape[1:])
        if through_host:  # torch keeps pinned blocks for reuse
            return torch.empty(shape, dtype=values.dtype, pin_memory=True)
        return values.new_empty(shape)

    source = empty(len(values)).copy_(values) if through_host else values.contiguous()
    result = empty(sum(received))
    timing.synchronize(source.device)  # MPI knows no streams
    # Counted in rows, since MPI's counts have 32 bits.
    row = MPI.BYTE.Create_contiguous(math.prod(values.shape[1:]) * values.itemsize).Commit()
    # mpi4py 4 has renamed this class.
    at = (MPI.buffer if hasattr(MPI, "buffer") else MPI.memory).fromaddress  # type: ignore[attr-defined,unused-ignore]
    comm.Alltoallv(
        [at(source.data_ptr(), source.nbytes), sent, row],
        [at(result.data_ptr(), result.nbytes), received, row],
    )
    row.Free()
    return result.to(values.device)


def mpi_is_gpu_aware(extension: str) -> bool:
    if os.environ.get("MPICH_GPU_SUPPORT_ENABLED") == "1":  # Cray's MPICH
        return True
    library = ctypes.CDLL(extension)  # its symbols include those of the MPI that it is linked to
    kinds = ("rocm", "hip") if torch.version.hip else ("cuda",)
    queries = (getattr(library, f"MPIX_Query_{kind}_support", None) for kind in kinds)
    return any(query is not None and query() == 1 for query in queries)


def measure_all_to_all(bench: Bench) -> None:
    backend = torch_backend(bench.group)
    comm = dist.new_group(backend=backend)
    theirs = HandWritten(bench, functools.partial(through_torch, comm))
    error, floor = bench.error(theirs.combine), bench.floor("expert")
    for call, ways in ((theirs.dispatch, 1), (theirs.combine, 1), (theirs.round_trip, 2)):
        name = f"torch ({backend})", "expert", call.__name__.replace("_", " ")
        bench.step(f"{name[2]} through {backend}")
        crossing = [ways * rows for rows in bench.direct_rows("expert")[1:]]
        bench.record(name, bench.time(call), ways * floor, error, crossing)
    dist.destroy_process_group(comm)
    *others, last = bench.report["measurements"]
    for ours in (row for row in others if (row["layout"], row["call"]) == name[1:]):
        speed = last["microseconds"] / ours["microseconds"]
        bench.report["round_trip"] = {"speed_over_all_to_all": speed}
