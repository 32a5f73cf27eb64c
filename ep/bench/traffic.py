"""The rows that a routing puts on each kind of link, worked out without the kernels.

These are a dispatch's rows in expert layout. A combine moves the same ones the other way.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ep.testing.workload import group_by


class ByLink(NamedTuple):
    """Each delivered row counts once in the first two: by whether another rank brought it."""

    within_rank: float
    between_ranks: float  # of one node
    between_nodes: float


class Load(NamedTuple):
    """Rows by rank. The loads of several sources add up."""

    delivered: Tensor  # [ranks]
    in_node: Tensor  # [2, ranks]: sent, received
    network: Tensor  # [2, ranks]

    def totals(self) -> ByLink:
        brought = int(self.in_node[1].sum())
        return ByLink(int(self.delivered.sum()) - brought, brought, int(self.network[1].sum()))


class Cluster:
    def __init__(self, nodes: Sequence[int], placement: Sequence[int]) -> None:
        """Each rank's node, and each expert's rank."""
        self._members = group_by(nodes)
        self._nodes = torch.tensor(nodes)
        self._ranks = torch.arange(len(nodes))
        self._placement = torch.tensor(placement)

    def load(self, source: int, ids: Tensor) -> Load:
        """ep sends a token once to a node, to a gateway that passes it once to each rank there."""
        ids, own_node = ids.cpu(), int(self._nodes[source])
        index = self._members[own_node].index(source)
        gateways = torch.tensor([members[index % len(members)] for members in self._members])
        homes = self._placement[ids]
        to_ranks = _tokens_reaching(homes, ids >= 0, len(self._ranks))
        to_nodes = _tokens_reaching(self._nodes[homes], ids >= 0, len(self._members))
        return Load(
            self._slots(ids),
            self._carry(gateways[self._nodes], self._ranks, to_ranks),
            self._carry(torch.full_like(gateways, source), gateways, to_nodes),
        )

    def direct_load(self, source: int, ids: Tensor, layout: str = "expert") -> Load:
        """An all-to-all sends a row for each slot, or each token and rank, straight to its rank."""
        ids, near = ids.cpu(), self._nodes == self._nodes[source]
        slots = self._slots(ids)
        if layout == "rank":
            slots = _tokens_reaching(self._placement[ids], ids >= 0, len(self._ranks))
        sources = torch.full_like(self._ranks, source)
        return Load(
            slots,
            self._carry(sources, self._ranks, slots * near),
            self._carry(sources, self._ranks, slots * ~near),
        )

    def _slots(self, ids: Tensor) -> Tensor:
        return torch.bincount(self._placement[ids[ids >= 0]], minlength=len(self._ranks))

    def _carry(self, senders: Tensor, receivers: Tensor, rows: Tensor) -> Tensor:
        rows, none = rows * (senders != receivers), torch.zeros_like(self._ranks)
        return torch.stack([none.index_add(0, ends, rows) for ends in (senders, receivers)])


def _tokens_reaching(places: Tensor, used: Tensor, count: int) -> Tensor:
    """For each of `count` places, the tokens that name it in at least one slot."""
    reached = torch.zeros(len(places), count + 1, dtype=torch.bool)
    return reached.scatter_(1, torch.where(used, places, count), True)[:, :count].sum(0)
