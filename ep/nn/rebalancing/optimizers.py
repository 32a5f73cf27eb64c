"""Finds the optimizers whose state must move with a layer's experts."""

import weakref
from collections.abc import Collection, Iterator

from torch import Tensor
from torch.optim import LBFGS, Optimizer

from ep._base.errors import InputError
from ep._base.torch_private import pytree

# Those that have made a step, or were given to `ep.rebalance`, in order; and whether it has hooks.
known: "weakref.WeakKeyDictionary[Optimizer, bool]" = weakref.WeakKeyDictionary()


def holds(optimizer: Optimizer, tensors: Collection[Tensor]) -> bool:
    return any(not set(tensors).isdisjoint(group["params"]) for group in optimizer.param_groups)


def of(tensors: Collection[Tensor]) -> list[Optimizer]:
    return [optimizer for optimizer in known if holds(optimizer, tensors)]


def state_of(optimizer: Optimizer, tensors: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """All but numbers, such as the step, which are the same for all experts."""
    if isinstance(optimizer, LBFGS):
        raise InputError("LBFGS keeps one flat state for all parameters, which cannot be moved")
    for name, tensor in tensors.items():
        for field, value in sorted(optimizer.state.get(tensor, {}).items()):
            for leaf in pytree.tree_leaves(value):
                if isinstance(leaf, Tensor) and leaf.dim() > 0:
                    yield f"the optimizer's {field} of {name}", leaf
