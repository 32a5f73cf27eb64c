"""A workload whose routing can be drawn for any cluster, also for one that is not there."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import ep
from ep.cli.workload import Inputs, Workload
from ep.exchange.settings import Settings

_ROUTING_SEEDS = 1 << 24  # above the inputs' seeds


@dataclass(frozen=True)
class ClusterWorkload(Workload):
    max_nodes: int | None = None  # that one token goes to

    def summary(self) -> dict[str, Any]:
        return super().summary() | {"max_nodes": self.max_nodes}

    def placement(self, ranks: int) -> tuple[int, ...]:
        """The exchange's default."""
        model = self.model
        return Settings.checked(
            ranks, model.experts, model.hidden, model.top_k, self.dtype, None, False, None
        ).placement

    def inputs(self, group: ep.Group, variant: int = 0) -> Inputs:
        routes = self.routes(group.rank, group._nodes, variant, group.device)
        return Inputs(super().inputs(group, variant).x, *routes)

    def routes(
        self, rank: int, nodes: Sequence[int], variant: int, device: torch.device
    ) -> tuple[Tensor, Tensor]:
        """The ids and weights of one rank's tokens. `nodes` has each rank's node."""
        if self.routing is not None:
            return self.recorded(rank, variant, device)
        seed = _ROUTING_SEEDS + variant * len(nodes) + rank
        generator = torch.Generator(device).manual_seed(seed)
        scores = torch.rand(self.tokens, self.model.experts, generator=generator, device=device)
        if self.max_nodes is not None:
            _keep_best_nodes(scores, self._experts_by_node(nodes), self.max_nodes, self.model.top_k)
        best, ids = scores.topk(self.model.top_k)
        return ids, best.softmax(-1)

    def require_enough_experts(self, nodes: Sequence[int]) -> None:
        if self.max_nodes is None:
            return
        fewest = sum(sorted(map(len, self._experts_by_node(nodes)))[: self.max_nodes])
        if fewest < self.model.top_k:
            raise ep.InputError(
                f"--max-nodes is {self.max_nodes}, but with {len(nodes)} ranks on {max(nodes) + 1}"
                f" nodes that many may hold only {fewest} experts, and a token needs"
                f" {self.model.top_k}; raise it, or make the nodes larger (--node-size, --nodes)"
            )

    def _experts_by_node(self, nodes: Sequence[int]) -> list[list[int]]:
        """Without the nodes that have none."""
        experts: dict[int, list[int]] = {}
        for expert, rank in enumerate(self.placement(len(nodes))):
            experts.setdefault(nodes[rank], []).append(expert)
        return list(experts.values())


def _keep_best_nodes(scores: Tensor, experts: list[list[int]], most: int, top_k: int) -> None:
    """As in DeepSeek-V3, a node is rated by the sum of its best top_k / most scores."""
    if len(experts) <= most:
        return
    rated = min(max(top_k // most, 1), *map(len, experts))
    ratings = torch.stack([scores[:, own].topk(rated).values.sum(1) for own in experts], dim=1)
    barred = torch.ones_like(ratings, dtype=torch.bool).scatter_(1, ratings.topk(most)[1], False)
    for node, own in enumerate(experts):
        scores[:, own] = scores[:, own].masked_fill(barred[:, node, None], -1)
