"""The usual hand-written exchange: sort, `all_to_all_single`, and `index_add_` on the way back."""

from dataclasses import dataclass

import torch
import torch.distributed as dist

from ep.cli import machine
from ep.cli.bench.bench import Bench, scale_rows, stand_in_factor


@dataclass
class _Sent:
    rows: torch.Tensor  # grouped by expert
    experts: torch.Tensor
    by_expert: torch.Tensor
    slots: torch.Tensor
    sent: list[int]
    received: list[int]


def measure_all_to_all(bench: Bench) -> None:
    group, top_k = bench.group, bench.workload.model.top_k
    # NCCL refuses ranks that share a GPU; gloo then goes through host memory.
    own_gpus = (
        group.device.type == "cuda"
        and len(machine.first_ranks_of_devices(bench.group)) == group.size
    )
    backend = "nccl" if own_gpus else "gloo"
    comm = dist.new_group(backend=backend)

    def all_to_all(values: torch.Tensor, sent: list[int], received: list[int]) -> torch.Tensor:
        values = values if own_gpus else values.cpu()
        result = values.new_empty((sum(received), *values.shape[1:]))
        dist.all_to_all_single(result, values, received, sent, group=comm)
        return result.to(group.device)

    def dispatch(variant: int) -> _Sent:
        x, ids, _ = bench.inputs[variant]
        ids = ids.flatten()
        slots = ids.argsort(stable=True)[int((ids < 0).sum()) :]
        counts = torch.bincount(bench.placement[ids[slots]], minlength=group.size)
        ones = [1] * group.size
        sent, received = counts.tolist(), all_to_all(counts, ones, ones).tolist()
        experts, by_expert = all_to_all(ids[slots], sent, received).sort(stable=True)
        rows = all_to_all(x[slots // top_k], sent, received)[by_expert]
        return _Sent(rows, experts, by_expert, slots, sent, received)

    batches = bench.each_variant(dispatch)
    for batch in batches:
        batch.rows = scale_rows(batch.rows, stand_in_factor(batch.experts))

    def combine(variant: int) -> torch.Tensor:
        x, _, weights = bench.inputs[variant]
        batch = batches[variant]
        by_source = torch.empty_like(batch.rows).index_copy_(0, batch.by_expert, batch.rows)
        rows = all_to_all(by_source, batch.received, batch.sent)
        weighted = rows * weights.flatten()[batch.slots, None]
        out = torch.zeros_like(x, dtype=torch.float32)
        return out.index_add_(0, batch.slots // top_k, weighted).to(x.dtype)

    error, floor = bench.error(combine), bench.floor("expert")
    crossing = bench.rows("expert", crossing=True)
    for name, call in (("dispatch", dispatch), ("combine", combine)):
        bench.step(f"{name} through {backend}")
        bench.record(
            (f"torch ({backend})", "expert", name),
            seconds=bench.time(call),
            floor=floor,
            error=error,
            crossing_rows=crossing,
        )
    dist.destroy_process_group(comm)
