"""A router's balancing loss and z-loss.

Tokens come in S sets of N, each balanced on its own. E experts, K top-k.
"""

from collections.abc import Callable

import torch
from torch import Tensor

SumOverRanks = Callable[[Tensor], Tensor]


def count_slots(topk_idx: Tensor, num_experts: int) -> Tensor:
    """[S, N, K] ids, where -1 skips a slot, to int64 [S, E]. Unlike bincount, it never waits."""
    bins = topk_idx.flatten(1) + 1
    counts = bins.new_zeros((bins.shape[0], num_experts + 1))
    return counts.scatter_add(1, bins, torch.ones_like(bins))[:, 1:]


def losses(
    probabilities: Tensor,
    counts: Tensor,
    z_sum: Tensor,
    top_k: int,
    *,
    by_sequence: bool,
    sum_over_ranks: SumOverRanks | None,
) -> Tensor:
    """The balancing loss and the z-loss, [2]. Both are means over the tokens, and 0 without any.

    With `sum_over_ranks`, the value is that of all ranks' tokens, and so is the mean of the ranks'
    gradients.

    Args:
        probabilities: [S, E], summed over each set's tokens.
        z_sum: the sum of the tokens' squared log-sum-exps.
    """
    own = torch.stack([_imbalance(probabilities, counts), z_sum])
    if sum_over_ranks is None:
        return own / (counts.sum() // top_k).clamp(min=1)

    experts = counts.shape[1]
    parts = counts.sum(0), probabilities.sum(0), own, own.new_ones(1)
    summed = sum_over_ranks(torch.cat([part.detach().double() for part in parts]))
    all_counts, all_probabilities, total, ranks = summed.split([experts, experts, 2, 1])
    if not by_sequence:
        own = torch.stack([_imbalance(probabilities, all_counts[None]), z_sum])
        total = torch.stack([_imbalance(all_probabilities[None], all_counts[None]), total[1]])
    tokens = (all_counts.sum() / top_k).clamp(min=1)
    means: Tensor = (total + (own - own.detach()) * ranks) / tokens
    return means.float()


def sum_nothing(load: Tensor, sum_over_ranks: SumOverRanks) -> None:
    """Takes part in the sum of `losses`, for a rank that has failed before it."""
    sum_over_ranks(load.new_zeros(2 * len(load) + 3, dtype=torch.float64))


def _imbalance(probabilities: Tensor, counts: Tensor) -> Tensor:
    """E times the sum of each expert's share of the slots times its summed probability."""
    shares = counts.to(probabilities.dtype) / counts.sum(1, keepdim=True).clamp(min=1)
    return counts.shape[1] * (shares * probabilities).sum()
