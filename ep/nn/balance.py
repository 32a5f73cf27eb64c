"""The balancing loss and the load counters of a router.

Tokens come in S sets of N, each balanced on its own. E experts, K top-k.
"""

from typing import Any, cast

import torch
from torch import Tensor

from ep.exchange.op import is_recorded


def count_slots(topk_idx: Tensor, num_experts: int) -> Tensor:
    """[S, N, K] ids, where -1 skips a slot, to int64 [S, E]. Unlike bincount, it never waits."""
    bins = topk_idx.flatten(1) + 1
    counts = bins.new_zeros((bins.shape[0], num_experts + 1))
    return counts.scatter_add(1, bins, torch.ones_like(bins))[:, 1:]


def balance_loss(probabilities: Tensor, counts: Tensor, top_k: int) -> Tensor:
    """E times the sum of each expert's share of the slots times its mean probability.

    `probabilities` is [S, N, E], zero for masked tokens. Sets weigh as their numbers of tokens do.
    The result is 1 for an even load, and 0 without tokens.
    """
    slots = counts.sum(1, keepdim=True)
    shares = counts.float() / slots.clamp(min=1)
    tokens = (slots.sum() // top_k).clamp(min=1)
    return counts.shape[1] * (shares * probabilities.sum(1)).sum() / tokens


class _AttachLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weights: Tensor, loss: Tensor) -> Tensor:
        return weights.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, grad.new_ones(())


def attach_loss(weights: Tensor, loss: Tensor) -> Tensor:
    """A backward pass through the result also backpropagates `loss`.

    A loss left on the module would have no graph under reentrant checkpointing, could not leave a
    compiled checkpoint, and would break deepcopy.
    """
    return cast(Tensor, _AttachLoss.apply(weights, loss))


def record(load: Tensor, last_loss: Tensor, counts: Tensor, loss: Tensor | None) -> None:
    """Updates the first two, unless activation checkpointing is repeating the call."""
    # Through an op, compiled code decides that when it runs, and checkpoint policies see one call.
    (record_routing if is_recorded() else _record)(load, last_loss, counts, loss)


def _record(load: Tensor, last_loss: Tensor, counts: Tensor, loss: Tensor | None) -> None:
    if torch._C._current_graph_task_id() != -1:  # within a backward pass
        return
    load.add_(counts)
    if loss is not None:
        last_loss.copy_(loss)


record_routing = torch.library.custom_op(
    "ep::record_routing", _record, mutates_args=("load", "last_loss")
)


@record_routing.register_fake
def _record_nothing(*_: Any) -> None:
    return None
