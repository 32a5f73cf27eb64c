"""Admits a new rank to a model that serves, and brings it its weights."""

import zlib
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ep._base.errors import Error, InputError, require_bool, require_timeout
from ep.balance.placement import Copies
from ep.balance.table import PlacementTable
from ep.balance.transfer import Send, point_to_point, transfer
from ep.comm.rejoin import Rendezvous, Store
from ep.exchange import admission
from ep.exchange.exchange import Exchange
from ep.gemm import weight_cache
from ep.nn.adapters import is_spread
from ep.nn.rebalancing.relocation import is_sharded


def admit(
    model: nn.Module | Exchange, store: Store, *, loaded: bool = False, timeout: float = 600.0
) -> int | None:
    """Gives a masked rank's place to a process from `ep.rejoin`, if one waits. Collective.

    The ranks that serve call it between batches, and get that rank or None. The new process calls
    it once, and waits for at most `timeout` seconds.

    Args:
        loaded: the new process has loaded its weights. Otherwise its experts come from their
            lasting copies, and all other parameters and buffers from the lowest active rank.
    """
    if not isinstance(model, nn.Module | Exchange):
        raise InputError(
            f"model is a {type(model).__name__}; it must be a torch.nn.Module or an ep.Exchange"
        )
    rendezvous, seconds = Rendezvous(store), require_timeout(timeout)
    module = nn.Module() if isinstance(model, Exchange) else model
    layers: dict[str, Any] = {name: m for name, m in module.named_modules() if is_spread(m)}
    exchanges = (
        [model] if isinstance(model, Exchange) else [m._any_exchange() for m in layers.values()]
    )
    if len({each._communicator for each in exchanges}) != 1:
        raise InputError("model must have experts that ep spreads, all over one exchange")
    if exchanges[0].on_failure != "mask":
        raise InputError("ep.admit needs an exchange that was made with on_failure='mask'")
    if any(map(is_sharded, layers.values())):
        raise InputError("the model is parallelized, and torch's process group admits no new rank")
    communicator, is_loaded = exchanges[0]._communicator, require_bool("loaded", loaded)
    if not admission.has_masked_ranks(communicator):
        return None
    weights = _Weights(module, layers, point_to_point(exchanges[0]), is_loaded)
    return admission.admit(communicator, rendezvous, weights, seconds)


class _Weights:
    def __init__(
        self, module: nn.Module, layers: dict[str, Any], exchange: Exchange, is_loaded: bool
    ) -> None:
        self._module, self._layers, self._is_loaded = module, layers, is_loaded
        self._exchange, self._communicator = exchange, exchange._communicator
        for layer in layers.values():
            layer._placement.drop_copies_if_written()

    def terms(self) -> Any:
        return self._outline(), self._is_loaded

    def refusal(self, rank: int, terms: Any) -> str | None:
        outline, is_loaded = terms
        if outline != self._outline():
            return "its model differs from the others' in the names, shapes or types of its tensors"
        masked = {*self._communicator.masked_ranks}
        for name, layer in self._layers.items() if not is_loaded else ():
            placement = layer._placement
            has_all = len(_copied_names(layer)) == len(layer._expert_tensors())
            for expert in _experts_of(placement, rank):
                if not has_all or {*placement.holders(expert)} <= masked:
                    return (
                        f"no active rank has a copy of expert {expert}{f' of {name}' * bool(name)}."
                        " Load the model's weights in the new process, and pass loaded=True"
                    )
        return None

    def fill(self, rank: int) -> None:
        ranks = self._communicator.channel.collectives(admission.PHASE)
        views = ranks.gather([self._is_loaded, self._communicator.masked_ranks])
        is_loaded, masked = views[rank][0], {r for _, each in views for r in each}
        serving = [r for r in range(ranks.size) if r != rank and r not in masked]
        if rank in masked or not serving:
            raise Error("a rank has failed meanwhile")
        copied = []
        for layer in self._layers.values():
            plan, names = ranks.gather([layer._placement.plan, _copied_names(layer)])[serving[0]]
            if plan is not None:
                plan = Copies(plan[0], {int(expert): each for expert, each in plan[1].items()})
                copied.append(self._fill_layer(layer, rank, serving, plan, names, is_loaded))
        if not is_loaded:
            self._send([Send(serving[0], rank, each, each) for each in self._other_tensors()])
        # A source that was masked on the way has sent zeros.
        if any({*each} - masked for each in ranks.gather(self._communicator.masked_ranks)):
            raise Error("a rank has failed while the weights were sent")
        weight_cache.clear()
        for use_copies in copied:
            use_copies()

    def _fill_layer(
        self,
        layer: Any,
        rank: int,
        serving: list[int],
        plan: Copies,
        names: list[str],
        is_loaded: bool,
    ) -> Callable[[], None]:
        """Sends the new rank its copies, and its experts unless it has them."""
        placement, tensors = layer._placement, layer._expert_tensors()
        own = [tensors[name] for name in names]
        placement.serve_from(layer._any_exchange()._experts_layer, own)
        with torch.inference_mode(False):
            copies = {each.data_ptr(): placement.empty_copies(each) for each in own}
        sources = {
            expert: holder
            for holder in serving
            for expert in (*plan.experts[holder], *_experts_of(placement, holder))
        }
        plan = _without_lost_copies(plan, rank, sources, placement.ranks)
        wanted = [*(() if is_loaded else _experts_of(placement, rank)), *plan.experts[rank]]
        if lost := [expert for expert in wanted if expert not in sources]:
            raise Error(f"the last copy of expert {lost[0]} has been lost meanwhile")

        def entry(tensor: Tensor, expert: int) -> Tensor | None:
            if expert in placement.local_experts:
                return tensor[placement.local_experts.index(expert)]
            held = plan.experts[placement.rank]
            return copies[tensor.data_ptr()][held.index(expert)] if expert in held else None

        entries = ((expert, entry(each.detach(), expert)) for expert in wanted for each in own)
        self._send([Send(sources[expert], rank, each, each) for expert, each in entries])
        return lambda: placement.use_copies(plan, copies, [*tensors.values()])

    def _send(self, sends: list[Send]) -> None:
        """Their results may have any strides."""
        rank, staged = self._exchange.group.rank, []
        for index, send in enumerate(sends):
            if send.target == rank and send.result is not None and not send.result.is_contiguous():
                staged.append((send.result, dense := send.result.new_empty(send.result.shape)))
                sends[index] = send._replace(result=dense)
        with torch.inference_mode():  # in which any tensor can be written
            transfer(self._exchange, sends)
            for result, dense in staged:
                result.copy_(dense)

    def _other_tensors(self) -> Iterator[Tensor]:
        by_expert = {
            id(t) for layer in self._layers.values() for t in layer._expert_tensors().values()
        }
        tensors = *self._module.parameters(), *self._module.buffers()
        return (tensor for tensor in tensors if id(tensor) not in by_expert)

    def _outline(self) -> int:
        stacked = [
            (path, name, each.shape[1:], each.dtype)
            for path, layer in self._layers.items()
            for name, each in layer._expert_tensors().items()
        ]
        others = [(each.shape, each.dtype) for each in self._other_tensors()]
        return zlib.crc32(repr((stacked, others)).encode())


def _experts_of(placement: PlacementTable, rank: int) -> list[int]:
    return [expert for expert, owner in enumerate(placement.ranks) if owner == rank]


def _without_lost_copies(
    plan: Copies, rank: int, sources: Container[int], owners: Sequence[int]
) -> Copies:
    """The new rank cannot hold a copy of an expert that is lost with another rank."""
    lost = [expert for expert in plan.experts[rank] if expert not in sources]
    experts = [*plan.experts]
    experts[rank] = [expert for expert in experts[rank] if expert not in lost]
    return Copies(experts, plan.targets | {e: [owners[e]] * len(experts) for e in lost})


def _copied_names(layer: Any) -> list[str]:
    """In the order in which calls read them."""
    placement = layer._placement
    names = {each.data_ptr(): name for name, each in layer._expert_tensors().items()}
    return [names[address] for address in placement.copied_from]
