"""Converts between a rank's stacked experts and checkpoint entries that name one expert each."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ep._base.errors import InputError
from ep._base.torch_private import is_persistent
from ep.nn.data_parallel import expert_tensors, is_dtensor, local_shard, overlap, owner_of

if TYPE_CHECKING:
    from ep.nn.weights import ExpertWeights


def stacked_tensors(layer: "ExpertWeights") -> dict[str, Tensor]:
    """The layer's stored tensors that differ by expert, under each name that they have."""
    stacked = set(expert_tensors(layer).values())
    parameters = layer.named_parameters(remove_duplicate=False)
    return {
        name: tensor
        for name, tensor in (*parameters, *layer.named_buffers(remove_duplicate=False))
        if tensor in stacked and is_persistent(*owner_of(layer, name))
    }


def held_experts(layer: "ExpertWeights", stacked: Tensor) -> list[int]:
    """The global number of each row of the local shard."""
    exchange, (local, offsets) = layer.exchange, local_shard(stacked)
    is_global = layer.is_parallel and is_dtensor(stacked)
    numbers = range(exchange.num_experts) if is_global else layer.local_experts
    return list(numbers[offsets[0] : offsets[0] + len(local)])


def split(layer: "ExpertWeights", stacked: Any) -> dict[int, Tensor]:
    """Views of the experts that this rank holds all or a part of. It does not communicate."""
    rows = [_with_own_storage(row) for row in local_shard(stacked)[0].unbind()]
    if is_dtensor(stacked) and any(p.is_shard() and p.dim > 0 for p in stacked.placements):
        from torch.distributed.tensor import Replicate, Shard

        placements = [
            Shard(p.dim - 1) if p.is_shard() and p.dim > 0 else Replicate()
            for p in stacked.placements
        ]
        rows = [_distributed(row, stacked, placements, stacked.shape[1:]) for row in rows]
    return dict(zip(held_experts(layer, stacked), rows, strict=True))


def _with_own_storage(row: Tensor) -> Tensor:
    """The same memory. safetensors takes tensors of one storage for tied weights, and keeps one."""
    if row.is_meta or not row.numel():
        return row
    last = sum((size - 1) * stride for size, stride in zip(row.shape, row.stride(), strict=True))
    start = row.storage_offset() * row.itemsize
    storage = row.untyped_storage()[start : start + (last + 1) * row.itemsize]
    return row.new_empty(0).set_(storage, 0, row.shape, row.stride())


def _distributed(local: Tensor, like: Any, placements: Sequence[Any], shape: torch.Size) -> Tensor:
    from torch.distributed.tensor import DTensor

    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(local, like.device_mesh, placements, shape=shape, stride=stride)


def select(
    layer: "ExpertWeights",
    target: Tensor,
    key: str,
    whole: Tensor | None,
    numbered: Mapping[int, tuple[str, Tensor]],
) -> dict[int, Tensor]:
    """This rank's part of each expert of `target`, from `whole` [E, ...] or from keyed entries."""
    local, offsets = local_shard(target)
    total, shape = layer.exchange.num_experts, list(target.shape[1:])
    experts, sizes = held_experts(layer, target), local.shape[1:]
    if whole is None:
        return {
            expert: region(*numbered[expert], shape, offsets[1:], sizes)
            for expert in experts
            if expert in numbered
        }
    if numbered:
        raise InputError(f"{key} and {numbered[min(numbered)][0]} are both given; only one may be")
    if whole.dim() and len(whole) != total:
        raise InputError(f"{key} has {len(whole)} experts; it must have all {total}")
    return {
        expert: region(key, whole, [total, *shape], (expert, *offsets[1:]), (1, *sizes))[0]
        for expert in experts
    }


def region(
    key: str, value: Tensor, shape: list[int], offsets: Sequence[int], sizes: Sequence[int]
) -> Tensor:
    if list(value.shape) != shape:
        raise InputError(f"{key} has shape {list(value.shape)}; it must be {shape}")
    part = overlap(*local_shard(value), offsets, sizes)
    if part.shape != tuple(sizes):
        raise InputError(
            f"{key} is another rank's shard, which lacks this rank's experts; it must be this"
            " rank's, or whole, as full_state_dict=True gives it"
        )
    return part


def stack(layer: "ExpertWeights", target: Any, rows: Mapping[int, Tensor]) -> Tensor:
    """A tensor in the layout of `target`, which gives the experts that `rows` lacks."""
    local, experts = local_shard(target)[0], held_experts(layer, target)
    if rows and len(rows) == len(experts):
        local = torch.stack([rows[expert] for expert in experts])
    elif rows:
        local = torch.stack([rows.get(e, local[i]).to(local) for i, e in enumerate(experts)])
    elif local.is_meta and not experts:  # `assign=True` must take this rank off meta too
        local = torch.empty_like(local, device=layer.exchange.group.device)
    return (
        _distributed(local, target, target.placements, target.shape)
        if is_dtensor(target)
        else local
    )


def places_for_number(key: str) -> Iterator[tuple[str, str]]:
    """Each head and tail of `key`, for `f"{head}{expert}.{tail}"`. A key alone does not tell."""
    starts = [0, *(place + 1 for place, letter in enumerate(key) if letter == ".")]
    return ((key[:start], key[start:]) for start in reversed(starts))


def numbers_in(key: str) -> Iterator[tuple[str, int, str]]:
    """Each way to read `key` as `f"{head}{expert}.{tail}"`."""
    for head, rest in places_for_number(key):
        number, _, tail = rest.partition(".")
        if number.isdecimal() and tail:
            yield head, int(number), tail


def other_forms(key: str) -> Iterator[str]:
    """What a checkpoint may call `key`, or its first expert, if it has the other form."""
    yield from (f"{head}0.{tail}" for head, tail in places_for_number(key))
    yield from (head + tail for head, _, tail in numbers_in(key))
