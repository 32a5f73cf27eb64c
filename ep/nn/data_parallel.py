"""How the layers sit with DDP and FSDP, which must never mix different ranks' experts."""

import contextlib
import sys
import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ep.errors import InputError
from ep.exchange.exchange import Exchange

_checked: weakref.WeakKeyDictionary[nn.Module, weakref.ref[nn.Module]] = weakref.WeakKeyDictionary()


def is_dtensor(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and rarely needed
    return module is not None and isinstance(value, module.DTensor)


@contextlib.contextmanager
def filling(parameter: Any) -> Iterator[torch.Tensor]:
    """Gives the whole parameter to fill, so that its values do not depend on any sharding."""
    if not is_dtensor(parameter):
        yield parameter
        return
    from torch.distributed.tensor import distribute_tensor

    whole = torch.empty(parameter.shape, dtype=parameter.dtype, device=parameter.device)
    yield whole
    mesh, placements = parameter.device_mesh, parameter.placements
    parameter.copy_(distribute_tensor(whole, mesh, placements, src_data_rank=None))


def refuse_mixing_by_fsdp(name: str, value: Any, exchange: Exchange) -> None:
    if is_dtensor(value):
        remedy = "give fully_shard ignored_params=set(ep.expert_parameters(model))"
        _require_replicas(f"{name} is sharded", value.device_mesh.size(), exchange, remedy)


def refuse_mixing_by_ddp(experts: nn.Module, exchange: Exchange) -> None:
    """For a forward pass: DDP gives modules no earlier sign."""
    ddp = DistributedDataParallel._get_active_ddp_module()
    if ddp is None or (experts in _checked and _checked[experts]() is ddp):
        return
    averaged = set(ddp._module_parameters)
    for name, parameter in experts.named_parameters(recurse=False):
        if parameter in averaged:
            remedy = "make DDP ignore ep.expert_parameters(model), and load the experts again"
            _require_replicas(f"DDP copies {name}", ddp.process_group.size(), exchange, remedy)
    _checked[experts] = weakref.ref(ddp)


def _require_replicas(what: str, ranks: int, exchange: Exchange, remedy: str) -> None:
    """A job has no more copies of an expert than it has room for exchanges."""
    copies = max(dist.get_world_size() // exchange.group.size, 1)
    if ranks > copies:
        raise InputError(
            f"{what} over {ranks} ranks, which hold different experts (at most {copies} can hold"
            f" the same); {remedy}"
        )


def expert_tensors(layer: Any) -> dict[str, torch.Tensor]:
    """The parameters and buffers of an `Experts` that have an entry for each local expert."""
    local = len(layer.exchange.local_experts)
    return {
        name: tensor
        for name, tensor in (*layer.named_parameters(), *layer.named_buffers())
        if not name.startswith("activation.")
        and tensor.dim() > 0
        and len(tensor) in ((local, layer.exchange.num_experts) if is_dtensor(tensor) else (local,))
    }
