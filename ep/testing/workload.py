"""A layer's shape, inputs and weights. All come from seeds, so any process can make any of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import ep
from ep.exchange.settings import default_placement
from ep.testing import layers
from ep.testing.models import Model
from ep.testing.routing import Routing

# Relative to the result's norm. A layer rounds about five times on its way.
_TOLERANCES = {torch.bfloat16: 1e-2, torch.float16: 2e-3, torch.float32: 1e-5}
FP8_TOLERANCE = 0.15  # one cast errs by 0.027, and the worst token more
_LOGITS_SPREAD = 0.8
_INPUT_SEEDS = 1 << 20  # above the experts' seeds


class Inputs(NamedTuple):
    x: Tensor
    ids: Tensor
    weights: Tensor


@dataclass(frozen=True)
class Workload:
    model: Model
    tokens: int  # a rank
    dtype: torch.dtype = torch.bfloat16
    name: str = "custom"
    recording: tuple[Path, Routing] | None = None  # without one, routing is uniform
    max_nodes: int | None = None  # that a token of uniform routing goes to
    skew: float | None = None  # what the logits of rank 0's experts gain, if they are uneven
    precision: str | None = None  # of the experts
    skew_moves: bool = False  # to the next rank's experts, with each variant

    @property
    def tolerance(self) -> float:
        return FP8_TOLERANCE if self.precision else _TOLERANCES[self.dtype]

    @property
    def weight_bytes(self) -> int:
        return self.model.experts * self.model.weights_per_expert * self.dtype.itemsize

    @property
    def row_bytes(self) -> int:
        return self.model.hidden * self.dtype.itemsize

    def layer_bytes(self, ranks: int) -> int:
        """A generous estimate for all ranks together: weights, rows under way, the reference."""
        per_slot = (4 * self.model.hidden + 3 * self.model.intermediate) * self.dtype.itemsize
        per_rank = self.tokens * self.model.top_k * per_slot + 8 * self.model.weights_per_expert
        return self.weight_bytes + ranks * per_rank

    def summary(self) -> dict[str, Any]:
        drawn = "uniform" if self.skew is None else f"skewed by {self.skew}"
        drawn += ", moving" * self.skew_moves
        return {
            "model": self.name,
            **self.model._asdict(),
            "tokens_per_rank": self.tokens,
            "dtype": str(self.dtype).removeprefix("torch."),
            "precision": self.precision,
            "routing": self.recording[0].name if self.recording else drawn,
            "max_nodes": self.max_nodes,
        }

    def exchange(self, group: ep.Group, timeout: float = 120, **settings: Any) -> ep.Exchange:
        model = self.model
        settings |= {"num_experts": model.experts, "hidden": model.hidden, "top_k": model.top_k}
        return ep.Exchange(group, dtype=self.dtype, timeout=timeout, **settings)

    def inputs(self, group: ep.Group, variant: int = 0) -> Inputs:
        """Variants are other random draws, and other layers of a recording."""
        seed = _INPUT_SEEDS + variant * group.size + group.rank
        random = torch.Generator(group.device).manual_seed(seed)
        x = torch.randn(self.tokens, self.model.hidden, generator=random, device=group.device)
        return Inputs(x.to(self.dtype), *self.routing(group.rank, group._nodes, random, variant))

    def routing(
        self, rank: int, nodes: Sequence[int], random: torch.Generator, variant: int = 0
    ) -> tuple[Tensor, Tensor]:
        """One rank's ids and weights, in any cluster. `nodes` has each rank's node."""
        if self.recording is not None:
            count, recorded, _ = self.recording[1].ids.shape
            chosen = variant % count, (rank * self.tokens + np.arange(self.tokens)) % recorded
            ids, weights = (torch.from_numpy(part[chosen]) for part in self.recording[1])
            return ids.to(random.device), weights.to(random.device)
        scores = torch.rand(self.tokens, self.model.experts, generator=random, device=random.device)
        if self.skew is not None:  # Gumbel noise on logits that all ranks share
            logits = torch.randn(self.model.experts, generator=torch.Generator().manual_seed(0))
            is_hot = torch.tensor(self.placement(len(nodes))) == 0
            shift = variant * int(is_hot.sum()) * self.skew_moves
            logits = (_LOGITS_SPREAD * logits + self.skew * is_hot).roll(shift)
            scores = logits.to(scores) - (-scores.log()).log()
        if (
            self.max_nodes is not None
            and len(experts := self.experts_by_node(nodes)) > self.max_nodes
        ):
            # As in DeepSeek-V3, a node is rated by the sum of its best top_k / max_nodes scores.
            rated = min(max(self.model.top_k // self.max_nodes, 1), *map(len, experts))
            ratings = torch.stack([scores[:, own].topk(rated).values.sum(1) for own in experts], 1)
            kept = ratings.topk(self.max_nodes).indices
            for node, own in enumerate(experts):
                scores[:, own] = scores[:, own].where((kept == node).any(1, keepdim=True), -1)
        best, ids = scores.topk(self.model.top_k)
        return ids, best.softmax(-1)

    def placement(self, ranks: int) -> tuple[int, ...]:
        return default_placement(self.model.experts, ranks)

    def experts_by_node(self, nodes: Sequence[int]) -> list[list[int]]:
        """Without the nodes that have none."""
        return group_by([nodes[rank] for rank in self.placement(len(nodes))])

    def expert_weights(self, expert: int, device: torch.device) -> dict[str, Tensor]:
        random = torch.Generator(device).manual_seed(expert)

        def uniform(bound: float, *shape: int) -> Tensor:
            values = torch.empty(shape, device=device, dtype=self.dtype)
            return values.uniform_(-bound, bound, generator=random)

        hidden, inner = self.model.hidden, self.model.intermediate
        weights = {
            "gate_up_proj": uniform((3 / hidden) ** 0.5, 2 * inner, hidden),
            "down_proj": uniform((3 / inner) ** 0.5, hidden, inner),
        }
        if self.model.bias:
            weights["gate_up_proj_bias"] = uniform(0.5, 2 * inner)
            weights["down_proj_bias"] = uniform(0.5, hidden)
        return weights

    @torch.no_grad()
    def experts(self, exchange: ep.Exchange) -> ep.Experts:
        device, model = exchange.group.device, self.model
        experts = ep.Experts(
            exchange,
            model.intermediate,
            activation=model.activation,
            bias=model.bias,
            precision=self.precision,
            device="meta",
        ).to_empty(device=device)
        for local, expert in enumerate(exchange.local_experts):
            for name, value in self.expert_weights(expert, device).items():
                experts.get_parameter(name)[local] = value
        return experts

    def reference(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """The layer's result, in f32."""
        used = ((e, self.expert_weights(e, x.device)) for e in ids[ids >= 0].unique().tolist())
        return layers.layer(
            used, x.float(), ids, weights, layers.ACTIVATIONS[self.model.activation]
        )


def group_by(keys: Sequence[int]) -> list[list[int]]:
    """The places of each key, in the order of their first ones."""
    places: dict[int, list[int]] = {}
    for place, key in enumerate(keys):
        places.setdefault(key, []).append(place)
    return list(places.values())
