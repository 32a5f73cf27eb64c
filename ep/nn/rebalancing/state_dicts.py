"""Keeps checkpoints right after experts have moved.

The rows of a DTensor, and of an optimizer's state, do not say which experts they are. So such a
layer's experts return to their first places whenever that state is saved or loaded, and leave again
with the next step, which outdates a state dict anyway.
"""

import functools
import weakref
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ep._base import torch_private
from ep._base.errors import InputError
from ep.gemm.planning.machine import is_capturing
from ep.nn.rebalancing import optimizers
from ep.nn.rebalancing.relocation import Relocation, is_sharded

# Both keep their order, which is the same on all ranks.
_returns: "weakref.WeakKeyDictionary[Any, bool]" = weakref.WeakKeyDictionary()
_chosen: "weakref.WeakKeyDictionary[Any, list[int]]" = weakref.WeakKeyDictionary()
_HAS_HOOKS = "_has_rebalancing_hooks"


def watch(layer: nn.Module, *, returns: bool) -> None:
    _returns[layer] = returns
    _chosen.pop(layer, None)
    for optimizer in optimizers.of([*layer.parameters()]):
        _watch_state(optimizer)
    if not vars(layer).get(_HAS_HOOKS):
        vars(layer)[_HAS_HOOKS] = True
        layer.register_state_dict_pre_hook(_before_state_dict)
        layer.register_load_state_dict_pre_hook(_before_loading)


def undo(layer: Any, phase: str) -> None:
    """Returns the experts for good. Collective."""
    if layer._placement.has_moved:
        with Relocation(layer, phase) as relocation:
            relocation.move(sorted(layer._placement.experts))
    _chosen.pop(layer, None)


@functools.cache
def watch_optimizers() -> None:
    """From before any step, since a state that stayed behind would meet the wrong experts."""
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def adopt(optimizer: Optimizer) -> None:
    if isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):
        adopt(inner)
    # The wrappers of accelerate and Lightning have no state of their own.
    if optimizer in optimizers.known or "state" not in vars(optimizer):
        return
    for layer in (layers := _layers_of(optimizer, _returns)):
        state = optimizers.state_of(optimizer, layer._expert_tensors())
        if layer._placement.has_moved and (found := next(state, None)):
            raise InputError(
                f"{found[0]} has not moved with the experts; make and load the optimizer before"
                " the first ep.rebalance, and pass it there"
            )
    optimizers.known[optimizer] = False
    if layers:
        _watch_state(optimizer)


def _watch_state(optimizer: Optimizer) -> None:
    if not optimizers.known[optimizer]:
        optimizers.known[optimizer] = True
        optimizer.register_state_dict_pre_hook(_before_optimizer_state)
        optimizer.register_load_state_dict_pre_hook(_before_optimizer_state)


def _layers_of(optimizer: Optimizer, layers: Any) -> list[Any]:
    return [each for each in layers if optimizers.holds(optimizer, [*each.parameters()])]


def _before_state_dict(layer: Any, *_: Any) -> None:
    placement = layer._placement
    if not (_returns.get(layer) and placement.has_moved):
        return
    # After a failure each rank saves what it can, under the experts' numbers.
    if is_sharded(layer) or not layer._any_exchange()._communicator.has_failed():
        chosen = placement.experts
        undo(layer, "saving or loading after ep.rebalance, which every rank must do")
        _chosen[layer] = chosen


def _before_loading(layer: Any, *_: Any) -> None:
    _before_state_dict(layer)
    layer._placement.drop_outdated_copies()


def _before_optimizer_state(optimizer: Optimizer, *_: Any) -> None:
    for layer in _layers_of(optimizer, _returns):
        _before_state_dict(layer)


@torch_private.never_compiled
def _before_step(optimizer: Optimizer, *_: Any) -> None:
    if optimizer not in optimizers.known:
        adopt(optimizer)


@torch_private.never_compiled
def _after_step(optimizer: Optimizer, *_: Any) -> None:
    for layer in _returns:
        if layer._placement.copies and optimizers.holds(optimizer, [*layer.parameters()]):
            layer._placement.drop_outdated_copies()  # a fused step leaves the versions as they are
    for layer in _layers_of(optimizer, _chosen):
        if not (torch_private.is_in_backward() or is_capturing(layer._placement.table.device)):
            with Relocation(layer, "moving the experts back after a checkpoint") as relocation:
                relocation.move(_chosen.pop(layer))
