"""How the layers sit with data parallelism, which must never mix different ranks' experts."""

import contextlib
import sys
import weakref
from collections.abc import Iterator
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ep._base.errors import InputError
from ep.exchange.exchange import Exchange

_checked: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def is_dtensor(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and rarely needed
    return module is not None and isinstance(value, module.DTensor)


def expert_tensors(layer: Any) -> dict[str, Tensor]:
    """The parameters and buffers of an `Experts` that have an entry for each local expert."""
    local = len(layer.exchange.local_experts)
    lengths = (local, layer.exchange.num_experts)
    return {
        name: tensor
        for name, tensor in (*layer.named_parameters(), *layer.named_buffers())
        if not name.startswith("activation.")
        and tensor.dim() > 0
        and len(tensor) in (lengths if is_dtensor(tensor) else (local,))
    }


def local_view(tensor: Any, ranks: int) -> Tensor:
    """This rank's experts as a plain tensor, whose gradient becomes a mean over `ranks`."""
    local = tensor.to_local() if is_dtensor(tensor) else tensor
    if ranks == 1 or not (local.requires_grad and torch.is_grad_enabled()):
        return cast(Tensor, local)
    return cast(Tensor, _Mean.apply(local, ranks))


class _Mean(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, ranks: int) -> Tensor:
        ctx.ranks = ranks
        ctx.set_materialize_grads(False)
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        return None if grad is None else grad / ctx.ranks, None


@contextlib.contextmanager
def filling(parameter: Any, local_experts: int | None = None) -> Iterator[Tensor]:
    """Gives the whole parameter to fill, so that its values do not depend on any sharding.

    Of a parallel layer's experts, it gives this rank's `local_experts`.
    """
    if not is_dtensor(parameter):
        yield parameter
        return
    shape, mesh, placements = parameter.shape, parameter.device_mesh, parameter.placements
    if local_experts is not None:
        shape, placements = (local_experts, *shape[1:]), placements[:-1]
    part = torch.empty(shape, dtype=parameter.dtype, device=parameter.device)
    yield part
    for dim, placement in enumerate(placements):
        if placement.is_shard():
            size = -(-part.shape[placement.dim] // mesh.size(dim))
            start = size * mesh.get_local_rank(dim)
            part = part[(*[slice(None)] * placement.dim, slice(start, start + size))]
    parameter.to_local().copy_(part)


def refuse_mixing_by_fsdp(name: str, value: Any, exchange: Exchange) -> None:
    remedy = "call ep.parallelize(model, shard=True) in place of FSDP"
    if is_dtensor(value):
        ranks = value.device_mesh.mesh.flatten().tolist()
        _require_replicas(f"{name} is sharded", ranks, exchange, remedy)
    elif hasattr(value._base, "_is_flat_param") and exchange.group.size > 1:
        raise InputError(f"FullyShardedDataParallel mixes the ranks' {name}; {remedy}")


def refuse_mixing_by_ddp() -> None:
    """For a forward pass, or its compilation: DDP gives modules no earlier sign."""
    ddp = DistributedDataParallel._get_active_ddp_module()
    if ddp is None or ddp in _checked:
        return
    averaged, ranks = set(ddp._module_parameters), dist.get_process_group_ranks(ddp.process_group)
    remedy = (
        "call ep.parallelize(model) in place of DDP, which has already replaced this rank's experts"
        " with rank 0's"
    )
    for layer in (module for module in ddp.module.modules() if hasattr(type(module), "_mean_over")):
        for name, tensor in expert_tensors(layer).items():
            if tensor in averaged:
                _require_replicas(f"DDP copies {name}", ranks, layer.exchange, remedy)
    _checked.add(ddp)


# What `torch.compiler.assume_constant_result` does, without its seconds of importing.
refuse_mixing_by_ddp._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _require_replicas(what: str, ranks: list[int], exchange: Exchange, remedy: str) -> None:
    """Copies of an expert lie in different exchanges, and a job has room for only so many."""
    group = exchange.group
    copies = max(dist.get_world_size() // group.size, 1)
    if len(ranks) > copies or len({*ranks} & {*group._torch_ranks}) > 1:
        raise InputError(f"{what} over {len(ranks)} ranks, which hold different experts; {remedy}")
