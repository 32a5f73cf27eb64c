"""Moves experts between ranks, so that a lasting skew costs no time."""

import collections
from collections.abc import Iterator
from typing import Any, Literal, overload

from torch import nn
from torch.optim import Optimizer

from ep._base.errors import InputError, require_bool
from ep.balance.table import PlacementTable
from ep.nn.adapters import is_spread, watch_peft
from ep.nn.rebalancing import state_dicts
from ep.nn.rebalancing.relocation import Relocation

_PHASE = "ep.rebalance"


def mark_spread(layer: nn.Module, placement: PlacementTable) -> None:
    """The layer also needs the methods `_any_exchange` and `_expert_tensors` of `ExpertWeights`."""
    vars(layer)["_placement"] = placement
    watch_peft()
    state_dicts.watch_optimizers()


@overload
def rebalance(
    model: nn.Module, optimizer: Optimizer | None = None, *, stepwise: Literal[False] = False
) -> None: ...
@overload
def rebalance(
    model: nn.Module, optimizer: Optimizer | None = None, *, stepwise: Literal[True]
) -> Iterator[str]: ...
def rebalance(
    model: nn.Module, optimizer: Optimizer | None = None, *, stepwise: bool = False
) -> Iterator[str] | None:
    """Places each layer's experts by their load since the last call of this. Collective.

    Their gradients and their state in any optimizer move with them. If the exchange has replicas,
    a layer that only serves also gets lasting copies of its busiest experts.

    Args:
        optimizer: is needed only if it has not yet made a step.
        stepwise: gives an iterator, of which each step moves one layer and gives its name. The
            model can be used between the steps.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"model is a {type(model).__name__}; it must be a torch.nn.Module")
    if optimizer is not None and not isinstance(optimizer, Optimizer):
        raise InputError(
            f"optimizer is a {type(optimizer).__name__}; it must be a torch.optim.Optimizer"
        )
    layers = {name: module for name, module in model.named_modules() if is_spread(module)}
    if not layers:
        raise InputError("model has no experts that ep spreads over ranks")
    _refuse_tied(layers)
    steps = _steps(model, layers, optimizer)
    if require_bool("stepwise", stepwise):
        return steps
    collections.deque(steps, 0)
    return None


def _steps(model: nn.Module, layers: dict[str, Any], optimizer: Optimizer | None) -> Iterator[str]:
    for name, layer in layers.items():
        with Relocation(layer, f"{_PHASE} of {name}" if name else _PHASE) as relocation:
            with relocation.all_or_none():
                if optimizer is not None:
                    state_dicts.adopt(optimizer)
                relocation.require_movable(model, name, has_optimizer=optimizer is not None)
            state_dicts.watch(layer, returns=relocation.has_unnamed_rows())
            relocation.even_out()
        yield name


def _refuse_tied(layers: dict[str, Any]) -> None:
    holders: dict[nn.Parameter, str] = {}
    for name, layer in layers.items():
        for key, tensor in layer._expert_tensors().items():
            if (first := holders.setdefault(tensor, name)) != name:
                raise InputError(
                    f"{name} shares {key} with {first}, but each layer has its own placement; use"
                    " one module in both places"
                )
