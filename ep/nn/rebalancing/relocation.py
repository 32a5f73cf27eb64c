"""Moves one layer's experts, with all that has an entry for each: on all ranks, or on none."""

import contextlib
import gc
import warnings
import weakref
import zlib
from collections.abc import Iterator
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ep._base import torch_private
from ep._base.errors import InputError, name_ranks
from ep.balance.placement import Copies, choose_copies, swap_experts
from ep.balance.table import AVERAGED, PlacementTable
from ep.balance.transfer import Send, point_to_point, transfer
from ep.comm.collectives import HostCollectives
from ep.gemm import weight_cache
from ep.gemm.planning.machine import is_capturing
from ep.nn.data_parallel import is_dtensor, local_shard, require_clear_owners
from ep.nn.rebalancing import optimizers

_last_load: "weakref.WeakKeyDictionary[PlacementTable, list[int]]" = weakref.WeakKeyDictionary()


def is_sharded(layer: nn.Module) -> bool:
    return hasattr(layer, torch_private.FSDP_MARK) or any(map(is_dtensor, layer.parameters()))


class Relocation:
    """A context, within which the layer's exchange makes no other call. All of it is collective."""

    def __init__(self, layer: Any, phase: str) -> None:
        self._layer, self._phase = layer, phase
        self._placement: PlacementTable = layer._placement
        if is_capturing(self._placement.table.device):
            raise InputError(f"{phase} waits for the peers, so a CUDA graph cannot capture it")
        self._exchange = point_to_point(layer._any_exchange())
        self._ranks = self._exchange._communicator.channel.collectives(phase)
        if hasattr(layer, "reshard"):  # FSDP may have left whole copies in the parameters' places
            layer.reshard()
        self._tensors: dict[str, Any] = layer._expert_tensors()
        self._is_sharded = is_sharded(layer)
        self._may_be_copied = (
            dist.is_initialized() and dist.get_world_size() >= 2 * self._ranks.size
        )
        # Exchanges side by side average their experts row by row, so they move them alike.
        self._mesh = HostCollectives()
        if (
            self._may_be_copied
            and (first := next(filter(is_dtensor, self._tensors.values()), None)) is not None
        ):
            self._mesh = HostCollectives.of_process_groups(first.device_mesh.get_all_groups())

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            for context in (torch.inference_mode(False), torch.no_grad()):
                stack.enter_context(context)
            stack.enter_context(self._exchange._communicator).synchronize()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._stack.__exit__(*exception)

    @property
    def _is_trained(self) -> bool:
        return bool(optimizers.of([*self._layer.parameters()]))

    def has_unnamed_rows(self) -> bool:
        """Whether a state dict may hold the experts stacked. The same on all ranks."""
        return self._is_sharded or any(self._ranks.gather(self._is_trained))

    @contextlib.contextmanager
    def all_or_none(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for ranks in (self._mesh, self._ranks) if self._mesh.size > 1 else (self._ranks,):
                stack.enter_context(ranks.all_or_none(self._phase))
            yield

    def require_movable(self, model: nn.Module, path: str, *, has_optimizer: bool) -> None:
        names = path.split(".")
        for depth in range(len(names)):  # FSDP may manage them as part of a larger unit
            _require_reduced(model.get_submodule(".".join(names[:depth])))
        if self._placement.averages:
            raise InputError(f"{AVERAGED}; average the model's state_dict() instead")
        if not self._is_sharded:
            require_clear_owners(model, path, self._layer, self._tensors)
        if self._is_trained and self._may_be_copied and not self._is_sharded:
            raise InputError(
                f"the exchange has {self._ranks.size} of {dist.get_world_size()} ranks, and the"
                " others may train copies of its experts; call ep.parallelize first"
            )
        trained = [name for name, tensor in self._tensors.items() if tensor.requires_grad]
        if has_optimizer and trained and not self._is_trained:
            raise InputError(
                f"the optimizer does not hold {trained[0]}, so any state for it would stay behind;"
                " it must hold the experts' own parameters, or they must be frozen"
            )

    def even_out(self) -> None:
        placement, settings = self._placement, self._exchange._layer.settings
        nodes = self._exchange.group._nodes_for(settings.on_failure)
        own = [placement.load(), self._can_copy()]
        for ranks in (self._ranks, self._mesh):
            loads, can_copy = zip(*ranks.gather(own), strict=True)
            own = [[sum(rows) for rows in zip(*loads, strict=False)], all(can_copy)]
        load: Any = own[0]
        if not any(load):  # it renews the last plan, which a rank admitted since does not know
            load = max(self._ranks.gather(_last_load.get(placement, load)))
        # With masks the experts stay, so that a new rank can load those of its place by itself.
        experts, copies, masks = placement.experts, None, self._exchange._communicator.masks
        if self._lacks_ranks():
            return
        if not masks:
            experts = swap_experts(load, experts, placement.ranks, nodes)
        if own[1]:
            owners = [placement.ranks[place] for place in _places(experts)]
            copies = choose_copies(load, owners, nodes, placement.slots, spares=masks)
        self.move(experts, copies)
        placement.forget_load()
        _last_load[placement] = load

    def _lacks_ranks(self) -> bool:
        """The same on all ranks. The copies that there are may then be an expert's last."""
        communicator = self._exchange._communicator
        if not communicator.masks or not any(self._ranks.gather(communicator.masked_ranks)):
            return False
        warnings.warn(
            "ep: a rank is masked, so ep.rebalance leaves the lasting copies as they are",
            RuntimeWarning,
            stacklevel=2,
        )
        return True

    def _can_copy(self) -> bool:
        """Only weights that calls read where they are stored, and do not train."""
        placement = self._placement
        dense = {
            local.data_ptr()
            for local, _ in map(local_shard, self._tensors.values())
            if len(local)
            and (local.is_contiguous() or (local.dim() > 2 and local.mT.is_contiguous()))
        }
        return (
            bool(placement.served_from)
            and set(placement.served_from) <= dense
            and not self._is_trained
        )

    def move(self, experts: list[int], copies: Copies | None = None) -> None:
        """The rows that it overwrites are kept until every rank has stored its new ones."""
        placement, before = self._placement, self._placement.experts
        stacked = self._agreed_tensors(experts)
        with self.all_or_none():
            filled = {
                each.data_ptr(): placement.empty_copies(each)
                for each in stacked
                if copies and each.data_ptr() in placement.served_from
            }
            sends, rows = self._sends(stacked, experts, copies, filled)
            backups = [row.clone() for row, _ in rows]
        try:
            with self.all_or_none():
                if sends:
                    transfer(self._exchange, sends)
                if self._lacks_ranks():
                    return
                self._store(rows, experts)
                if copies is not None:
                    placement.use_copies(copies, filled, [*self._tensors.values()])
                self._synchronize()
            # A late rank finds the votes of peers that have given up since, and put the rows back.
            for ranks in (self._ranks, self._mesh):
                ranks.gather(None)
        except BaseException:
            self._store([(row, old) for (row, _), old in zip(rows, backups, strict=True)], before)
            self._synchronize()
            raise

    def _agreed_tensors(self, experts: list[int]) -> list[Tensor]:
        """This rank's parts, each once. All ranks must have the same."""
        for is_last_try in (False, True):
            with self.all_or_none():
                stacked = self._local_tensors()
            outline = [(name, each.shape[1:], each.dtype) for name, each in stacked]
            sums = self._ranks.gather(zlib.crc32(repr((outline, experts)).encode()))
            others = [rank for rank, own in enumerate(sums) if own != sums[0]]
            if not any(self._mesh.gather(bool(others))):
                break
            if is_last_try:
                raise InputError(
                    f"{self._phase} failed: the experts of {name_ranks(others)} differ from"
                    " rank 0's in their tensors, in having gradients, or in their optimizer state"
                )
            gc.collect()  # a dropped optimizer may live on, on some ranks
        return [each for _, each in stacked]

    def _local_tensors(self) -> list[tuple[str, Tensor]]:
        _require_reduced(self._layer)
        named = list(self._tensors.items())
        named += [(f"{name}.grad", each.grad) for name, each in named if each.grad is not None]
        for optimizer in optimizers.of(self._tensors.values()):
            named += optimizers.state_of(optimizer, self._tensors)
        count, found = len(self._placement.places), dict[int, tuple[str, Tensor]]()
        for name, tensor in named:
            local = local_shard(tensor)[0]
            if local.is_meta or type(local) is not Tensor or len(local) != count:
                what = (
                    "on meta"
                    if local.is_meta
                    else f"a {type(local).__name__} of shape {[*local.shape]}"
                )
                raise InputError(
                    f"{name} is {what}; it must have a row for each of {count} experts"
                )
            found.setdefault(id(tensor), (name, local))
        return list(found.values())

    def _sends(
        self,
        stacked: list[Tensor],
        experts: list[int],
        copies: Copies | None,
        filled: dict[int, Tensor],
    ) -> tuple[list[Send], list[tuple[Tensor, Tensor]]]:
        """Also gives each row that is to be overwritten, with where its new values arrive."""
        placement = self._placement
        rank, ranks, old = placement.rank, placement.ranks, _places(placement.experts)
        row_of = {place: row for row, place in enumerate(placement.places)}
        moved = [
            (expert, ranks[place], row_of.get(place, 0))
            for place, expert in enumerate(experts)
            if old[expert] != place
        ]
        copied = [
            (expert, holder, slot)
            for holder, held in enumerate(copies.experts if copies else ())
            for slot, expert in enumerate(held)
        ]
        sends, rows = [], []
        for own in stacked:
            for targets, moves in ((own, moved), (filled.get(own.data_ptr()), copied)):
                for expert, target, row in moves if targets is not None else ():
                    source, result = ranks[old[expert]], None
                    if target == rank and targets is not None:
                        rows.append((targets[row], result := own.new_empty(own.shape[1:])))
                    tensor = own[row_of[old[expert]]] if source == rank else None
                    sends.append(Send(source, target, tensor, result))
        return sends, rows

    def _store(self, rows: list[tuple[Tensor, Tensor]], experts: list[int]) -> None:
        placement = self._placement
        with torch.inference_mode():  # in which any tensor can be written
            for row, values in rows:
                row.copy_(values)
        weight_cache.clear()
        if experts == placement.experts:
            placement.drop_copies()
        else:
            placement.place(experts)

    def _synchronize(self) -> None:
        """The next call may be on any stream."""
        if (device := self._placement.table.device).type != "cpu":
            torch.cuda.synchronize(device)


def _require_reduced(module: nn.Module) -> None:
    if torch_private.has_unreduced_gradients(module):
        raise InputError("FSDP is accumulating gradients, which cannot move; finish the step first")


def _places(experts: list[int]) -> list[int]:
    return sorted(range(len(experts)), key=experts.__getitem__)
