"""How the layers sit with data parallelism, which must never mix different ranks' experts."""

import contextlib
import sys
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ep._base import torch_private
from ep._base.errors import InputError
from ep.exchange.exchange import Exchange

_checked: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def is_dtensor(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and rarely needed
    return module is not None and isinstance(value, module.DTensor)


def expert_tensors(layer: Any, count: int | None = None) -> dict[str, Tensor]:
    """The layer's parameters and buffers that have an entry for each expert.

    `count` is for a layer of another library, which holds that many.
    """
    local, total, activation = count, count, "act_fn."
    if count is None:
        local, total = len(layer.exchange.local_experts), layer.exchange.num_experts
        activation = "activation."
    return {
        name: tensor
        for name, tensor in (*layer.named_parameters(), *layer.named_buffers())
        if not name.startswith(activation)
        and tensor.dim() > 0
        and len(tensor) in (local, total if is_dtensor(tensor) else local)
    }


def require_clear_owners(
    model: nn.Module, path: str, layer: Any, tensors: dict[str, Tensor]
) -> None:
    """Anything else might be a part of each expert, or common to all of them."""
    local, inside = len(layer._placement.places), set(layer.modules())
    added = {name: p for name, p in layer.named_parameters() if not name.startswith("activation.")}
    for name, parameter in added.items():
        owner = owner_of(layer, name)[0]
        # A factor [rank, inputs] of a common adapter looks like a row for each expert.
        is_doubtful = (
            owner is not layer
            and parameter.dim() == 2
            and local > 1
            and any(local in p.shape[1:] for p in owner.parameters(recurse=False))
        )
        if name in tensors and not is_doubtful:
            continue
        others = (module for module in model.modules() if module not in inside)
        if name not in tensors and any(parameter in set(m.parameters(False)) for m in others):
            continue
        raise InputError(
            f"{path}.{name}".lstrip(".") + f" has shape {list(parameter.shape)}; within experts, a"
            f" parameter must be [{local}, rows, columns], with an entry for each local expert"
        )


def owner_of(module: nn.Module, name: str) -> tuple[nn.Module, str]:
    """The submodule that holds the tensor of that name, and its name there."""
    path, _, leaf = name.rpartition(".")
    return module.get_submodule(path), leaf


def local_shard(tensor: Any) -> tuple[Tensor, tuple[int, ...]]:
    """What this rank holds of a tensor, and where that starts."""
    if not is_dtensor(tensor):
        return tensor.detach(), (0,) * tensor.dim()
    return tensor.detach().to_local(), torch_private.shard_offsets(tensor)


def overlap(
    part: Tensor, offsets: Sequence[int], other_offsets: Sequence[int], other_sizes: Sequence[int]
) -> Tensor:
    """A view of what a part of a tensor has in common with another part."""
    starts = (other - own for own, other in zip(offsets, other_offsets, strict=True))
    ranges = zip(starts, other_sizes, strict=True)
    return part[tuple(slice(max(start, 0), max(start + size, 0)) for start, size in ranges)]


def shard_like(whole: Any, like: Any) -> Any:
    """Cuts a plain tensor as a DTensor of its shape is cut. All else is for torch to judge."""
    is_plain = isinstance(whole, Tensor) and not is_dtensor(whole)
    if not (is_plain and is_dtensor(like) and whole.shape == like.shape):
        return whole
    from torch.distributed.tensor import distribute_tensor

    shard = distribute_tensor(whole.detach(), like.device_mesh, like.placements, src_data_rank=None)
    return shard.clone()  # a view would keep the whole alive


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
def filling(parameter: Any, *, own_experts: bool = False) -> Iterator[Tensor]:
    """Gives the whole parameter to fill, so that its values do not depend on any sharding.

    Of a parallel layer's experts, it gives this rank's `own_experts`.
    """
    if not is_dtensor(parameter):
        yield parameter
        return
    (local, offsets), shape, starts = (
        local_shard(parameter),
        [*parameter.shape],
        [0] * parameter.ndim,
    )
    if own_experts:
        shape[0], starts[0] = len(local), offsets[0]
    yield (whole := local.new_empty(shape))
    local.copy_(overlap(whole, starts, offsets, local.shape))


def refuse_mixing_by_fsdp(name: str, value: Any, exchange: Exchange) -> None:
    remedy = "call ep.parallelize(model, shard=True) in place of FSDP"
    if is_dtensor(value):
        ranks = value.device_mesh.mesh.flatten().tolist()
        _require_replicas(f"{name} is sharded", ranks, exchange, remedy)
    elif torch_private.is_in_flat_parameter(value) and exchange.group.size > 1:
        raise InputError(f"FullyShardedDataParallel mixes the ranks' {name}; {remedy}")


@torch_private.assume_constant_result
def refuse_mixing_by_ddp() -> None:
    """For a forward pass, or its compilation: DDP gives modules no earlier sign."""
    ddp = torch_private.running_ddp()
    if ddp is None or ddp in _checked:
        return
    averaged = torch_private.averaged_parameters(ddp)
    ranks = dist.get_process_group_ranks(ddp.process_group)
    remedy = (
        "call ep.parallelize(model) in place of DDP, which has already replaced this rank's experts"
        " with rank 0's"
    )
    for layer in (module for module in ddp.module.modules() if hasattr(type(module), "_mean_over")):
        for name, tensor in expert_tensors(layer).items():
            if tensor in averaged:
                _require_replicas(f"DDP copies {name}", ranks, layer.exchange, remedy)
    _checked.add(ddp)


def _require_replicas(what: str, ranks: list[int], exchange: Exchange, remedy: str) -> None:
    """Copies of an expert lie in different exchanges, and a job has room for only so many."""
    group = exchange.group
    copies = max(dist.get_world_size() // group.size, 1)
    if len(ranks) > copies or len({*ranks} & {*group._torch_ranks}) > 1:
        raise InputError(f"{what} over {len(ranks)} ranks, which hold different experts; {remedy}")
