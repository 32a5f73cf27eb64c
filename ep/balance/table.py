"""Where one layer's experts lie now. The dispatch reads that from a table on the device, so it can
change under a captured graph, and it adds each expert's rows to counters there."""

import math
import warnings
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ep._base.errors import InputError
from ep._base.torch_private import callers_arguments, mark_static_address, version_of
from ep._core import MAX_REPLICAS
from ep.balance.placement import Copies
from ep.exchange.layer import Layer

AVERAGED = (
    "an AveragedModel follows the parameters row by row, so ep.rebalance would mix its experts"
)
_by_address: "weakref.WeakValueDictionary[int, PlacementTable]" = weakref.WeakValueDictionary()


class PlacementTable:
    """`ranks` has the rank of each place, which is named by the expert that starts there."""

    def __init__(self, ranks: Sequence[int], rank: int, size: int, device: torch.device) -> None:
        self.ranks, self.rank = ranks, rank
        self.places = [place for place, holder in enumerate(ranks) if holder == rank]
        self.experts = list(range(len(ranks)))  # in each place
        self.local_experts = self.places
        # As csrc/bindings/calls.h reads them.
        all_ids = len(ranks) + size * MAX_REPLICAS
        sizes = [2 * (len(self.places) + MAX_REPLICAS), len(ranks), len(ranks), all_ids, size]
        with torch.inference_mode(False):
            self.table = torch.zeros(sum(sizes), dtype=torch.int32, device=device)
            self.local_index = torch.tensor(self.places, dtype=torch.int64, device=device)
            counters, *tables, rank_load = self.table.data.split(sizes)
            # The last leads round the ids that hold an expert, for when a rank is masked.
            self._ids, self._ids_with_copies, self._next_holders = tables
            self.rank_load: Tensor = rank_load
            self._counters = counters.view(torch.int64)
            for ids in tables:
                torch.arange(len(ids), out=ids, device=device)
        for tensor in (self.table, self.local_index):
            mark_static_address(tensor)
        self._load = [0] * len(ranks)  # what has been taken from the counters
        self.slots = 0  # of the exchange that ran the last call
        self.served_from: tuple[int, ...] = ()  # its weights' addresses, if it had no gradient
        self.copies: dict[int, Tensor] = {}  # by those addresses; graphs keep reading them
        self.plan: Copies | None = None  # of the copies, while they are in use
        self._copied: list[int] = []  # the experts in this rank's slots
        self._sources: tuple[tuple[int, ...], list[tuple[Tensor, int]]] | None = None
        self._operands: list[Tensor | None] = []
        self.averages = weakref.WeakSet[PlacementTable]()  # those of an `AveragedModel`
        _by_address[self.table.data_ptr()] = self

    @property
    def has_moved(self) -> bool:
        return self.experts != list(range(len(self.ranks)))

    def load(self) -> list[int]:
        """Each expert's rows that this rank has counted since `forget_load`."""
        counted = zip((*self.local_experts, *self._copied), self._counters.tolist(), strict=False)
        self._counters.zero_()
        for expert, rows in counted:
            self._load[expert] += rows
        return self._load

    def forget_load(self) -> None:
        self._load = [0] * len(self.ranks)

    def place(self, experts: list[int]) -> None:
        """For when the weights lie so. It ends the use of any copies."""
        self.load()
        self.experts, self.local_experts = experts, [experts[place] for place in self.places]
        self.local_index.copy_(torch.tensor(self.local_experts, device="cpu"))
        self._ids.copy_(torch.tensor(experts, device="cpu").argsort())
        self._copied = []
        self.drop_copies()
        torch.autograd.graph.increment_version(self.table)  # which earlier calls have saved

    def empty_copies(self, own: Tensor) -> Tensor:
        """Room for the slots' entries. That of earlier copies is used again, for the graphs."""
        form, found = self._form_of_slots(own), self.copies.get(own.data_ptr())
        if found is not None and found.dtype is own.dtype and (found.shape, found.stride()) == form:
            return found
        return own.new_empty_strided(*form)

    def _form_of_slots(self, own: Tensor) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """A shape and strides, with which their entries lie as those of this rank's experts do."""
        return (self.slots, *own.shape[1:]), (math.prod(own.shape[1:]), *own.stride()[1:])

    def use_copies(self, plan: Copies, copies: dict[int, Tensor], sources: list[Tensor]) -> None:
        """`copies` have been filled from `sources`, the tensors of this rank and its peers."""
        self.load()
        ids, next_holders = self._ids.tolist(), list(range(len(self._next_holders)))
        for holder, held in enumerate(plan.experts):
            for slot, expert in enumerate(held):
                own, copy = ids[expert], len(ids) + holder * self.slots + slot
                next_holders[copy], next_holders[own] = next_holders[own], copy
        self._next_holders.copy_(torch.tensor(next_holders, device="cpu"))
        for expert, targets in plan.targets.items():
            if expert in (held := plan.experts[target := targets[self.rank]]):
                ids[expert] = len(ids) + target * self.slots + held.index(expert)
        self._ids_with_copies.copy_(torch.tensor(ids, device="cpu"))
        versions = [(each, version_of(each)) for each in sources if not each.is_inference()]
        self.copies, self._copied, self._operands = copies, plan.experts[self.rank], []
        self._sources, self.plan = (self.served_from, versions), plan

    def drop_copies(self) -> None:
        """Graphs then send their rows to the experts themselves."""
        self._sources = self.plan = None
        self._ids_with_copies.copy_(self._ids)
        torch.arange(len(self._next_holders), out=self._next_holders, device=self.table.device)

    def holders(self, expert: int) -> list[int]:
        copies = enumerate(self.plan.experts if self.plan else ())
        owner = self.ranks[self.experts.index(expert)]
        return [owner, *(rank for rank, held in copies if expert in held)]

    def drop_outdated_copies(self) -> None:
        if self._sources is not None:
            self.drop_copies()
            warnings.warn(
                "ep: a layer's weights have changed, so it does without its lasting copies until"
                " the next ep.rebalance",
                RuntimeWarning,
                stacklevel=2,
            )

    def drop_copies_if_written(self) -> None:
        if self._sources and any(version_of(each) != old for each, old in self._sources[1]):
            self.drop_outdated_copies()

    @property
    def copied_from(self) -> tuple[int, ...]:
        return self._sources[0] if self._sources else ()

    def serve_from(self, layer: Layer, weights: Sequence[Tensor | None]) -> None:
        """Notes the weights of a call without a gradient, or none for a call with one."""
        if self.slots != layer.slots:
            self.slots = layer.slots
            layer.holders.add(self)
        self.served_from = tuple(each.data_ptr() for each in weights if each is not None)

    def _copies_of(self, weights: Sequence[Tensor | None]) -> list[Tensor | None] | None:
        self.drop_copies_if_written()
        if self.copied_from != self.served_from:
            self.drop_outdated_copies()
        if self._sources is None:
            return None
        self._operands = self._operands or [w if w is None else self._viewed(w) for w in weights]
        return self._operands

    def _viewed(self, own: Tensor) -> Tensor:
        """A call's weights may be any view of a parameter that keeps its experts apart."""
        storage = self.copies[own.data_ptr()].untyped_storage()
        with torch.inference_mode(False):
            view = torch.empty(0, dtype=own.dtype, device=own.device)
            return view.set_(storage, 0, *self._form_of_slots(own))

    def __deepcopy__(self, memo: dict[int, Any]) -> "PlacementTable":
        made = PlacementTable(self.ranks, self.rank, len(self.rank_load), self.table.device)
        if self.has_moved:
            made.place(self.experts)
        if callers_arguments("torch.optim.swa_utils", "__init__"):
            if version_of(self.table):
                raise InputError(AVERAGED)
            self.averages.add(made)
        return made


def lasting_copies(
    table: Tensor, layer: Layer, weights: Sequence[Tensor | None], trains: bool
) -> list[Tensor | None] | None:
    """For a call on an exchange with replicas: the copies' `weights`, if it is to use those."""
    placement = _by_address.get(table.data_ptr())
    if placement is None:  # a tool has cloned the op's arguments
        return None
    placement.serve_from(layer, () if trains else weights)
    return None if trains else placement._copies_of(weights)


def rank_load_of(table: Tensor, ranks: int) -> Tensor:
    return table.data[-ranks:]
