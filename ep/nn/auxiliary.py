"""Brings the routers' auxiliary losses to the user's loss.

An eager call's loss is a tensor with a graph, which is kept until `balance_loss` takes it. Compiled
code cannot hand such a tensor out, and reentrant checkpointing has no graph until it recomputes.
Their losses are deferred: the router's backward pass takes the gradient that `balance_loss` has
received. Autograd runs the latest node first, so that gradient is there in time.
"""

from typing import Any, Self, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ep._base import torch_private
from ep._base.errors import InputError
from ep.exchange.exchange import Exchange
from ep.moe.router import find_state, new_key

_UNUSED = (
    "a router has a balance_coefficient or z_loss_coefficient, but its loss has no part in this"
    " backward pass. Add ep.balance_loss(model) to your loss, or assign router.loss_scale the"
    " factor on your loss"
)
_ALONE = (
    "ep.balance_loss of compiled or reentrantly checkpointed routers reaches them only together"
    " with the model's output. Add it to your loss, and make one backward pass of both"
)
_CAPTURED = "a CUDA graph can hold a router's sum over the ranks only after ep.parallelize"
_DEFERRED = -1  # in place of an epoch


class AuxiliaryState:
    """What a router keeps between its calls, `balance_loss` and the backward pass."""

    def __init__(self, exchange: Exchange) -> None:
        self.exchange = exchange
        self.process_group: dist.ProcessGroup | None = None  # of `ep.parallelize`
        self.has_scale = False
        # In place and on the device, so that compiled code and captured graphs follow them.
        self.scale = torch.ones((), dtype=torch.float32, device=exchange.group.device)
        self._gradient, self._one = torch.zeros_like(self.scale), torch.ones_like(self.scale)
        # The sum for `balance_loss`, and then the last call's balancing loss and z-loss.
        self.values = self.scale.new_zeros(3)
        self.key = new_key(self, self.scale.device)

        self.graphs: list[Tensor] = []
        self._epoch = 0  # how often `balance_loss` has asked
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

    def add_over_ranks(self, values: Tensor) -> None:
        """The same in place, where no compiler sees it."""
        if self.process_group is not None:
            dist.all_reduce(values, group=self.process_group)
        elif self.exchange.group.size > 1:
            with self.exchange._communicator as communicator:
                if communicator.is_capturing():
                    raise InputError(_CAPTURED)
                parts = communicator.channel.all_gather(
                    values.tolist(), "the router's sum over the ranks"
                )
            given = [each.value for each in parts if not each.is_stand_in]
            values.copy_(torch.tensor(given, dtype=torch.float64).sum(0))

    def epoch(self) -> int:
        """Of a call that is made now."""
        if torch.compiler.is_compiling() or torch_private.is_in_backward() or self.has_scale:
            return _DEFERRED
        return self._epoch

    def keep(self, loss: Tensor) -> None:
        if self.epoch() != _DEFERRED and loss.requires_grad:
            self.graphs.append(loss)

    def counters(self, load: Tensor, trains: bool) -> tuple[Tensor | None, Tensor | None]:
        """What an eager training call's kernels write to."""
        has_graph = torch.is_grad_enabled()
        return _counters(load, self.values, self.key, has_graph, trains and not has_graph)

    def record(self, load: Tensor, counts: Tensor, losses: Tensor | None, trains: bool) -> None:
        """Through an op, compiled code decides when it runs, and checkpoint policies see it."""
        has_graph = torch.is_grad_enabled()
        is_deferred = trains and (torch.compiler.is_compiling() or not has_graph)
        _record_op(load, self.values, counts, losses, self.key, has_graph, is_deferred)

    def is_waiting(self) -> bool:
        """Whether a loss has yet to get its gradient through `balance_loss`."""
        return bool(self.graphs or self._deferred)

    def take(self, weight: Tensor) -> tuple[Tensor, list[Tensor], bool]:
        """The sum since the last time, what its gradient goes to, and whether any is deferred."""
        total, inputs, deferred = self.values[0].clone(), self.graphs, self._deferred
        self.values[0].zero_()
        self._epoch, self.graphs, self._deferred = self._epoch + 1, [], set()
        # `torch.autograd.grad` runs only the nodes that lead to its inputs. Beside a reentrant
        # call, DDP would take such an edge for a second gradient.
        return total, [*inputs, weight] if deferred == {False} else inputs, bool(deferred)

    def receive(self, gradient: Tensor, is_awaited: bool) -> None:
        self._gradient.copy_(gradient)
        self._has_gradient, self._is_awaited = True, is_awaited

    def loss_gradient(self, given: Tensor | None, epoch: int) -> Tensor | None:
        """For a call of that epoch. None if its loss is part of another backward pass."""
        if epoch == self._epoch:
            raise InputError(_UNUSED)
        if epoch != _DEFERRED:
            return given
        if self.has_scale or self._has_gradient:
            self._is_awaited = False
            return self._one if self.has_scale else self._gradient
        if self._deferred:
            raise InputError(_UNUSED)
        return None

    def end_backward(self) -> bool:
        """Whether every deferred loss has had its gradient."""
        is_complete = not self._is_awaited
        self._has_gradient = self._is_awaited = False
        return is_complete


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


def _counters(
    load: Tensor, values: Tensor, key: Tensor, has_graph: bool, is_deferred: bool
) -> tuple[Tensor | None, Tensor | None]:
    """`load` if a training call counts, and `values` if it is logged. It counts once, although
    activation checkpointing repeats it."""
    if torch_private.is_in_backward():
        return None, None
    if not (has_graph or torch_private.is_in_function()):
        return None, values
    if is_deferred and not (state := find_state(key)).has_scale:
        state._deferred.add(not has_graph)
    return load, values


@torch.library.custom_op("ep::record_routing", mutates_args=("load", "values"))
def _record_op(
    load: Tensor,
    values: Tensor,
    counts: Tensor,
    losses: Tensor | None,
    key: Tensor,
    has_graph: bool,
    is_deferred: bool,
) -> None:
    counted, logged = _counters(load, values, key, has_graph, is_deferred)
    if counted is not None:
        load.add_(counts)
    if logged is not None and losses is not None:
        values[1:] = losses[1:3]
        if counted is not None:
            values[0].add_(losses[0])


@torch.library.custom_op("ep::sum_over_ranks", mutates_args=())
def _ranks_op(values: Tensor, key: Tensor) -> Tensor:
    result = values.clone()
    find_state(key).add_over_ranks(result)
    return result


_record_op.register_fake(lambda *_: None)
_ranks_op.register_fake(lambda values, key: torch.empty_like(values))
