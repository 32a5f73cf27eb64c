"""Moves weights to the redundant experts that a client has chosen, and their gradients back."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ep._base.errors import InputError
from ep.balance.transfer import Send, transfer
from ep.compat.deepep.runtime import Runtime, Shape
from ep.exchange.exchange import Exchange
from ep.exchange.tensors import require_tensor

Tensors = Sequence[Tensor] | Tensor
_ROW = 4096  # bf16 elements. Tensors travel as rows of so many.


class Copy(NamedTuple):
    owner: int
    expert: int  # among the owner's
    holder: int
    slot: int


class RedundantExperts:
    """Its calls are collective. Each reads the mapping on the host."""

    def __init__(self, runtime: Runtime, node_ranks: int) -> None:
        self._runtime, self._rank, self._node_ranks = runtime, runtime.group.rank, node_ranks

    def prefetch(self, redundant: Tensors, own: Tensors, mapping: Tensor, num_sms: int) -> None:
        redundant, own = (t if isinstance(t, Sequence) else [t] for t in (redundant, own))
        copies = self._copies("weights", redundant, own, mapping)
        sends = [
            Send(
                copy.owner,
                copy.holder,
                source[copy.expert] if copy.owner == self._rank else None,
                target[copy.slot] if copy.holder == self._rank else None,
            )
            for target, source in zip(redundant, own, strict=True)
            for copy in copies
        ]
        transfer(self._exchange(num_sms), sends)

    def reduce(self, redundant: Tensor, own: Tensor, mapping: Tensor, num_sms: int) -> None:
        """Slot by slot, which bounds the memory, and in the order of the ranks."""
        copies = self._copies("grads", [redundant], [own], mapping)
        for slot in sorted({copy.slot for copy in copies}):
            due = [copy for copy in copies if copy.slot == slot]
            arrivals = {copy: torch.empty_like(own[0]) for copy in due if copy.owner == self._rank}
            sends = [
                Send(
                    copy.holder,
                    copy.owner,
                    redundant[slot] if copy.holder == self._rank else None,
                    arrivals.get(copy),
                )
                for copy in due
            ]
            transfer(self._exchange(num_sms), sends)
            for copy, gradient in arrivals.items():
                own[copy.expert].add_(gradient)

    def _exchange(self, num_sms: int) -> Exchange:
        shape = Shape(self._runtime.group.size, 1, _ROW, torch.bfloat16)
        return self._runtime.exchange(shape, num_sms)

    def _copies(
        self, kind: str, redundant: Sequence[Tensor], own: Sequence[Tensor], mapping: Tensor
    ) -> list[Copy]:
        """Those of all nodes. If a rank's arguments are wrong, all raise."""
        runtime, ranks, phase = self._runtime, self._node_ranks, f"moving redundant experts' {kind}"
        runtime.require_set_up(phase)
        with runtime.group._channel.all_or_none(phase) as answers:
            require_tensor(
                "redundancy_mapping", mapping, (ranks, None), (torch.int32,), runtime.device
            )
            sizes = _sizes(kind, redundant, own, mapping.shape[1], runtime.device)
            answers.append([[kind, len(own[0]), sizes], mapping.tolist()])
        shapes, tables = zip(*answers, strict=True)
        if other := next((each for each in shapes if each != shapes[0]), None):
            raise InputError(
                "the ranks disagree on the call, the number of experts or their bytes:"
                f" {shapes[0]} and {other}"
            )
        copies, experts = [], len(own[0])
        for holder, table in enumerate(tables):
            first = holder - holder % ranks
            if table != tables[first]:
                raise InputError(f"ranks {first} and {holder} disagree on redundancy_mapping")
            for slot, expert in enumerate(table[holder - first]):
                owner = first + expert // experts
                if not -1 <= expert < ranks * experts or owner == holder:
                    raise InputError(
                        f"redundancy_mapping gives rank {holder} the expert {expert}; it must be"
                        f" -1, or below {ranks * experts} and another rank's"
                    )
                if expert >= 0:
                    copies.append(Copy(owner, expert % experts, holder, slot))
        return copies


def _sizes(
    kind: str, redundant: Sequence[Tensor], own: Sequence[Tensor], slots: int, device: torch.device
) -> list[int]:
    """An expert's bytes in each of the tensors."""

    def size_of(name: str, tensor: Tensor, count: int | None) -> int:
        if not isinstance(tensor, Tensor):
            raise InputError(f"{name} has a {type(tensor).__name__}; it must have only tensors")
        dtype = torch.float32 if kind == "grads" else tensor.dtype
        require_tensor(name, tensor, (count, *[None] * (tensor.ndim - 1)), (dtype,), device)
        if not tensor.is_contiguous():
            raise InputError(f"{name} is not contiguous; it must be")
        return tensor.shape[1:].numel() * tensor.itemsize

    name = f"expert_{kind}"
    sizes = [size_of(name, each, len(own[0]) if i else None) for i, each in enumerate(own)]
    if not sizes or not len(own[0]):
        raise InputError(f"{name} is empty; it must have this rank's experts")
    if (found := [size_of(f"redundant_{name}", each, slots) for each in redundant]) != sizes:
        raise InputError(f"redundant_{name} has {found} bytes for an expert; it must have {sizes}")
    return sizes
