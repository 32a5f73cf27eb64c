"""Brings a layer's tokens to the ranks of their experts, and the results back."""

import weakref
from typing import Any

import torch
from torch import Tensor

from ep._base import torch_private
from ep._base.errors import InputError
from ep.balance.placement import chunk_placement
from ep.balance.table import PlacementTable
from ep.comm.group import Group
from ep.compat.transformers import experts as local
from ep.compat.transformers.exchanges import Exchanges
from ep.compat.transformers.shares import Shares
from ep.compat.transformers.weights import gemm_dtype, hidden_size, stacked_tensors
from ep.exchange.exchange import Exchange
from ep.nn.data_parallel import is_dtensor
from ep.nn.rebalancing import mark_spread


def own_experts(num_experts: int, mesh: Any) -> list[int]:
    placement, rank = chunk_placement(num_experts, mesh.size()), mesh.get_local_rank()
    return [expert for expert in range(num_experts) if placement[expert] == rank]


class _Ranks:
    """What the layers of one model have in common. Making it is collective."""

    def __init__(self, model: object, ep_mesh: Any, tp_mesh: Any) -> None:
        self.model = model  # kept alive, so that nothing else gets its id
        self.of_experts = Exchanges(Group(ep_mesh.get_group(), ep_mesh.device_type))
        self.of_batch = None
        sharing = 1 if tp_mesh is None else tp_mesh.size()
        if sharing > 1:
            self.of_batch = Exchanges(Group(tp_mesh.get_group(), tp_mesh.device_type))
        self.one_batch = sharing == ep_mesh.size()
        self._layers_run: set[int] = set()

    def begins_pass(self, layer: object) -> bool:
        """Whether this call is the first of a forward pass. A recomputation is none."""
        if torch_private.is_in_backward():
            return False
        if id(layer) in self._layers_run:
            self._layers_run.clear()
        self._layers_run.add(id(layer))
        return len(self._layers_run) == 1


# Never shared between models: ranks collect an old one at different times, and would disagree on
# whether to make a new one.
_by_model: weakref.WeakValueDictionary[int, _Ranks] = weakref.WeakValueDictionary()


class Transport:
    """An `EPImplementation` of transformers, which makes one for each layer.

    Args:
        tp_mesh: the ranks that hold the same batch, or None if each has its own.
        model: an object that stands for the model. By default `ep_mesh`, which is made for each.
        num_experts: of all ranks. By default each has as many as this one.
    """

    def __init__(
        self,
        experts: Any,
        ep_mesh: Any,
        tp_mesh: Any,
        model: object = None,
        num_experts: int | None = None,
    ) -> None:
        model = ep_mesh if model is None else model
        self._ranks = _by_model.get(id(model)) or _Ranks(model, ep_mesh, tp_mesh)
        _by_model[id(model)] = self._ranks
        self._module, self._own_forward = experts, experts.forward
        self._num_experts = num_experts or experts.num_experts * ep_mesh.size()
        group = self.group
        ranks = chunk_placement(self._num_experts, group.size)
        self._placement = PlacementTable(ranks, group.rank, group.size, group.device)
        mark_spread(experts, self._placement)
        vars(experts).update(_any_exchange=self._any_exchange, _expert_tensors=self._expert_tensors)

    @property
    def group(self) -> Group:
        assert self._ranks.of_experts.group is not None
        return self._ranks.of_experts.group

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        x, ids, weights, ranks = hidden_states, top_k_index, top_k_weights, self._ranks
        on_gemms = self._is_on_gemms()
        if on_gemms:
            x = x.to(gemm_dtype(self._module, x))
        exchange = ranks.of_experts.get(self._num_experts, ids.shape[-1], x)
        compiling = torch.compiler.is_compiling()
        capturing = not compiling and exchange._communicator.is_capturing()

        shares, most = None, None
        if ranks.of_batch is not None:
            shares = Shares(ranks.of_batch, x.shape[0])
            if not (compiling or capturing):
                if ranks.begins_pass(self):  # it waits for the device, so later layers do without
                    shares.require_same_batch(x)
            elif ranks.one_batch:  # only then do all ranks know that the call is small
                most = local.static_tokens(exchange, shares.largest)
        if capturing and most is None:
            raise InputError(
                "a CUDA graph needs ep_size to equal tp_size, and the batch to have at most"
                f" {exchange.max_tokens} tokens a rank; see ep.compat.transformers.configure"
            )

        static = most is not None
        if shares is not None:
            x, ids, weights = shares.take(x, static), ids[shares.own], shares.take(weights, static)
        if on_gemms:
            out = local.on_gemms(
                self._module, exchange, x, ids, weights, most, self._placement.table
            )
        else:
            out = local.on_own_forward(
                self._own_forward, exchange, x, ids, weights, most, self._placement.table
            )
        return (out if shares is None else shares.join(out, static)).to(hidden_states.dtype)

    def _any_exchange(self) -> Exchange:
        """The layer's own depends on a call's types."""
        rows = torch.empty(
            (0, hidden_size(self._module)), dtype=torch.bfloat16, device=self.group.device
        )
        return self._ranks.of_experts.get(self.group.size, 1, rows)

    def _expert_tensors(self) -> dict[str, Tensor]:
        counts = {True: self._num_experts, False: len(self._placement.places)}
        return {
            name: tensor
            for is_whole, count in counts.items()
            for name, tensor in stacked_tensors(self._module, count).items()
            if is_dtensor(tensor) == is_whole
        }

    def _is_on_gemms(self) -> bool:
        """Asked in each call, since a loaded model can change its implementation."""
        config = getattr(self._module, "config", None)
        return getattr(config, "_experts_implementation", None) == local.NAME
