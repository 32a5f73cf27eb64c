"""A layer's shape, inputs and weights. All come from seeds, so any process can make any of them."""

import argparse
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

import ep
from ep.cli.models import MODELS, Model
from ep.cli.routing import GRANITE_PROSE, Routing, read_routing

# Relative to the result's norm. A layer rounds about five times on its way.
TOLERANCE = {torch.bfloat16: 1e-2, torch.float16: 2e-3, torch.float32: 1e-5}
_INPUT_SEEDS = 1 << 20  # above the experts' seeds


class Inputs(NamedTuple):
    x: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor


@dataclass(frozen=True)
class Workload:
    name: str
    model: Model
    tokens: int
    dtype: torch.dtype
    routing_name: str
    routing: Routing | None

    @classmethod
    def from_options(cls, options: argparse.Namespace, name: str, tokens: int) -> "Workload":
        name = options.model or name
        model = MODELS[name]
        source = options.routing or (GRANITE_PROSE if name == "granite-1b" else "uniform")
        path = None if source == "uniform" else Path(source).expanduser()
        return cls(
            name=name,
            model=model,
            tokens=options.tokens or tokens,
            dtype=getattr(torch, options.dtype),
            routing_name="uniform" if path is None else path.name,
            routing=None if path is None else read_routing(path, model),
        )

    def summary(self) -> dict[str, Any]:
        return {
            "model": self.name,
            **self.model._asdict(),
            "tokens_per_rank": self.tokens,
            "dtype": str(self.dtype).removeprefix("torch."),
            "routing": self.routing_name,
        }

    def exchange(self, group: ep.Group, **settings: Any) -> ep.Exchange:
        return ep.Exchange(
            group,
            num_experts=self.model.experts,
            hidden=self.model.hidden,
            top_k=self.model.top_k,
            dtype=self.dtype,
            timeout=120,
            **settings,
        )

    def inputs(self, group: ep.Group, variant: int = 0) -> Inputs:
        """Variants are other random draws, and other layers of a recording."""
        device = group.device
        seed = _INPUT_SEEDS + variant * group.size + group.rank
        generator = torch.Generator(device).manual_seed(seed)
        x = torch.randn(self.tokens, self.model.hidden, generator=generator, device=device)
        if self.routing is None:
            scores = torch.rand(self.tokens, self.model.experts, generator=generator, device=device)
            best, ids = scores.topk(self.model.top_k)
            return Inputs(x.to(self.dtype), ids, best.softmax(-1))
        layers, recorded, _ = self.routing.ids.shape
        chosen = variant % layers, (group.rank * self.tokens + np.arange(self.tokens)) % recorded
        ids = torch.from_numpy(self.routing.ids[chosen]).to(device)
        return Inputs(
            x.to(self.dtype), ids, torch.from_numpy(self.routing.weights[chosen]).to(device)
        )

    def expert_weights(
        self, expert: int, device: torch.device
    ) -> tuple[torch.Tensor, torch.Tensor]:
        generator = torch.Generator(device).manual_seed(expert)

        def matrix(outputs: int, inputs: int) -> torch.Tensor:
            values = torch.empty(outputs, inputs, device=device)
            bound = (3 / inputs) ** 0.5
            return values.uniform_(-bound, bound, generator=generator).to(self.dtype)

        hidden, intermediate = self.model.hidden, self.model.intermediate
        return matrix(2 * intermediate, hidden), matrix(hidden, intermediate)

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

    @torch.no_grad()
    def experts(self, exchange: ep.Exchange) -> ep.Experts:
        device = exchange.group.device
        experts = ep.Experts(exchange, self.model.intermediate, device="meta").to_empty(
            device=device
        )
        for local, expert in enumerate(exchange.local_experts):
            experts.gate_up_proj[local], experts.down_proj[local] = self.expert_weights(
                expert, device
            )
        return experts

    def reference(self, inputs: Inputs) -> torch.Tensor:
        """The layer in one process, in f32 and plain torch, one expert at a time."""
        out = torch.zeros_like(inputs.x, dtype=torch.float32)
        for expert in inputs.ids[inputs.ids >= 0].unique().tolist():
            tokens, slots = torch.where(inputs.ids == expert)
            gate_up, down = self.expert_weights(expert, out.device)
            gate, up = F.linear(inputs.x[tokens].float(), gate_up.float()).chunk(2, dim=-1)
            rows = F.linear(F.silu(gate) * up, down.float())
            out.index_add_(0, tokens, rows * inputs.weights[tokens, slots, None])
        return out


def relative_error(result: torch.Tensor, expected: torch.Tensor) -> float:
    """Of the worst token, so that one wrong row cannot hide among thousands. NaN counts as inf."""
    errors = (result.float() - expected).norm(dim=1) / expected.norm(dim=1).clamp_min(1e-30)
    return float(errors.nan_to_num(nan=float("inf"), posinf=float("inf")).max())
