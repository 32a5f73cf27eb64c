"""Brings the routers' auxiliary losses to the user's loss.

An eager call's loss is a tensor with a graph, which is kept until `balance_loss` takes it. Compiled
code cannot hand such a tensor out, and reentrant checkpointing has no graph until it recomputes.
Their losses are deferred: they hang on the routing weights, and take the gradient that
`balance_loss` has received. Autograd runs the latest node first, so that gradient is there in time.
"""

import weakref
from dataclasses import dataclass
from typing import Any, Self, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ep._base import torch_private
from ep._base.errors import InputError
from ep.exchange.exchange import Exchange
from ep.exchange.op import is_recorded, refuse_transforms

_UNUSED = (
    "a router has a balance_coefficient or z_loss_coefficient, but its loss has no part in this"
    " backward pass. Add ep.balance_loss(model) to your loss, or assign router.loss_scale the"
    " factor on your loss"
)
_ALONE = (
    "ep.balance_loss of compiled or reentrantly checkpointed routers reaches them only together"
    " with the model's output. Add it to your loss, and make one backward pass of both"
)


@dataclass
class _Call:
    is_asked: bool = False


class AuxiliaryState:
    """What a router keeps between its calls, `balance_loss` and the backward pass."""

    def __init__(self, exchange: Exchange) -> None:
        self.exchange = exchange
        self.process_group: dist.ProcessGroup | None = None  # of `ep.parallelize`
        self.has_scale = False
        # In place and on the device, so that compiled code and captured graphs follow them.
        self.scale = torch.ones((), dtype=torch.float32, device=exchange.group.device)
        self._gradient = torch.zeros_like(self.scale)
        # The sum for `balance_loss`, and then the last call's balancing loss and z-loss.
        self.values = self.scale.new_zeros(3)
        # Ops find this object by a tensor, since any other argument compiles each layer anew.
        self.key = self.scale.new_empty((), dtype=torch.int64)
        _by_key[self.key.fill_(self.key.data_ptr()).data_ptr()] = self

        self.graphs: list[Tensor] = []
        self._call = _Call()  # stands for all eager calls since the last `take`
        self._deferred: set[bool] = set()  # for each kind of call, whether it is reentrant
        self._has_gradient = self._is_awaited = False

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = type(self)(self.exchange)
        twin.process_group, twin.has_scale = self.process_group, self.has_scale
        twin.scale.copy_(self.scale)
        twin.values[1:] = self.values[1:]
        return twin

    def sum_over_ranks(self, values: Tensor) -> Tensor:
        """Over the mesh of `ep.parallelize`, or else the exchange."""
        return cast(Tensor, _ranks_op(values, self.key))

    def attach(self, weights: Tensor, loss: Tensor) -> Tensor:
        """Gives the routing weights, whose backward pass sees to it that `loss` counts."""
        call = None
        if not (torch.compiler.is_compiling() or torch_private.is_in_backward() or self.has_scale):
            call = self._call
        loss = loss * self.scale.clone()
        if call is not None and loss.requires_grad:
            self.graphs.append(loss)
        return cast(Tensor, _Attach.apply(weights, loss, self.key, call))

    def record(
        self, load: Tensor, counts: Tensor, values: Tensor | None = None, *, trains: bool = False
    ) -> None:
        """Counts a training call once, although activation checkpointing repeats it."""
        refuse_transforms()
        is_compiled, has_graph = torch.compiler.is_compiling(), torch.is_grad_enabled()
        is_deferred = trains and (is_compiled or not has_graph)
        # Through an op, compiled code decides when it runs, and checkpoint policies see one call.
        record = _record_op if is_recorded() else _record
        record(load, self.values, counts, values, self.key, has_graph, is_deferred)

    def is_waiting(self) -> bool:
        """Whether a loss has yet to get its gradient through `balance_loss`."""
        return bool(self.graphs or self._deferred)

    def take(self, weight: Tensor) -> tuple[Tensor, list[Tensor], bool]:
        """The sum since the last time, what its gradient goes to, and whether any is deferred."""
        total, inputs, deferred = self.values[0].clone(), self.graphs, self._deferred
        self.values[0].zero_()
        self._call.is_asked = True
        self._call, self.graphs, self._deferred = _Call(), [], set()
        # `torch.autograd.grad` runs only the nodes that lead to its inputs. Beside a reentrant
        # call, DDP would take such an edge for a second gradient.
        return total, [*inputs, weight] if deferred == {False} else inputs, bool(deferred)

    def receive(self, gradient: Tensor, is_awaited: bool) -> None:
        self._gradient.copy_(gradient)
        self._has_gradient, self._is_awaited = True, is_awaited

    def deferred_gradient(self) -> Tensor:
        if self.has_scale:
            self._is_awaited = False
            return torch.ones_like(self._gradient)
        if self._has_gradient:
            self._is_awaited = False
            return self._gradient.clone()
        if self._deferred:
            raise InputError(_UNUSED)
        return torch.zeros_like(self._gradient)  # it is part of another backward pass

    def end_backward(self) -> bool:
        """Whether every deferred loss has had its gradient."""
        is_complete = not self._is_awaited
        self._has_gradient = self._is_awaited = False
        return is_complete


_by_key: "weakref.WeakValueDictionary[int, AuxiliaryState]" = weakref.WeakValueDictionary()


def _find(key: Tensor) -> AuxiliaryState:
    """The key also holds its own address, since a saved-tensor hook may give back a copy."""
    return _by_key.get(key.data_ptr()) or _by_key[int(key)]


def states_of(model: nn.Module) -> list[tuple[Any, AuxiliaryState]]:
    found = ((module, vars(module).get("_auxiliary")) for module in model.modules())
    return [(router, state) for router, state in found if isinstance(state, AuxiliaryState)]


def balance_loss(model: nn.Module) -> Tensor:
    """The routers' balancing losses and z-losses, each times its coefficient, summed over the
    training calls since the last time. Add it to your loss."""
    if not isinstance(model, nn.Module):
        raise InputError(f"model is a {type(model).__name__}; it must be a torch.nn.Module")
    return (torch.compiler.disable(_sum) if torch.compiler.is_compiling() else _sum)(model)


def _sum(model: nn.Module) -> Tensor:
    routers = states_of(model)
    if not routers:
        return torch.zeros(())
    totals, inputs, awaited = zip(*(state.take(r.weight) for r, state in routers), strict=True)
    total = torch.stack(totals).sum().requires_grad_(torch.is_grad_enabled())
    receivers = [(state, flag) for (_, state), flag in zip(routers, awaited, strict=True)]
    return cast(Tensor, _Sum.apply(total, receivers, *(t for each in inputs for t in each)))


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, total: Tensor, receivers: list[tuple[AuxiliaryState, bool]], *inputs: Tensor
    ) -> Tensor:
        ctx.receivers, ctx.is_loss = receivers, [each.dim() == 0 for each in inputs]
        return total.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        states = [state for state, _ in ctx.receivers]
        for state, is_awaited in ctx.receivers:
            state.receive(grad, is_awaited)

        def finish() -> None:
            if not all([state.end_backward() for state in states]):
                raise InputError(_ALONE)

        torch_private.after_backward(finish)
        return None, None, *(grad if is_loss else None for is_loss in ctx.is_loss)


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weights: Tensor, loss: Tensor, key: Tensor, call: _Call | None) -> Tensor:
        ctx.key, ctx.call = key, call
        return weights.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.call is None:
            return grad, _gradient_op(grad, ctx.key), None, None
        if not ctx.call.is_asked:
            raise InputError(_UNUSED)
        return grad, None, None, None


def _record(
    load: Tensor,
    kept: Tensor,
    counts: Tensor,
    values: Tensor | None,
    key: Tensor,
    has_graph: bool,
    is_deferred: bool,
) -> None:
    if torch_private.is_in_backward():
        return
    if values is not None:
        kept[1:] = values[1:]
    if not (has_graph or torch_private.is_in_function()):
        return
    load.add_(counts)
    if values is not None:
        kept[0].add_(values[0])
        if is_deferred and not (state := _find(key)).has_scale:
            state._deferred.add(not has_graph)


_record_op = torch.library.custom_op("ep::record_routing", _record, mutates_args=("load", "kept"))
_record_op.register_fake(lambda *_: None)


@torch.library.custom_op("ep::auxiliary_gradient", mutates_args=())
def _gradient_op(grad: Tensor, key: Tensor) -> Tensor:
    """`grad` only keeps a compiler from moving this into the forward pass."""
    return _find(key).deferred_gradient()


_gradient_op.register_fake(lambda grad, key: grad.new_empty((), dtype=torch.float32))


@torch.library.custom_op("ep::sum_over_ranks", mutates_args=())
def _ranks_op(values: Tensor, key: Tensor) -> Tensor:
    state, result = _find(key), values.clone()
    if state.process_group is not None:
        dist.all_reduce(result, group=state.process_group)
    elif state.exchange.group.size > 1:
        with state.exchange._link as link:
            if link.is_capturing():
                raise InputError(
                    "a CUDA graph can hold a router's sum over the ranks only after ep.parallelize"
                )
            messages = link._channel.all_gather(values.tolist(), "the router's sum over the ranks")
        result.copy_(torch.tensor([each.value for each in messages], dtype=values.dtype).sum(0))
    return result


_ranks_op.register_fake(lambda values, key: torch.empty_like(values))
