"""A layer's shape, inputs and weights. All come from seeds, so any process can make any of them."""

import argparse
import os
from collections.abc import Callable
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


def _clamped_glu(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    gate = gate.clamp(max=7)
    return gate * torch.sigmoid(1.702 * gate) * (up.clamp(-7, 7) + 1)


# The models' activations once more, so that a reference shares no code with what it checks.
PLAIN_ACTIVATIONS: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "swiglu": lambda gate, up: F.silu(gate) * up,
    "clamped_glu": _clamped_glu,
}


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
        sizes = {size: getattr(options, size, None) for size in ("hidden", "experts")}
        model = MODELS[name]._replace(**{size: value for size, value in sizes.items() if value})
        if model.experts < model.top_k:
            raise ep.InputError(f"--experts is {model.experts}; {name} needs {model.top_k} or more")
        source = options.routing or (GRANITE_PROSE if name == "granite-1b" else "uniform")
        path = None if source == "uniform" else Path(os.path.expanduser(source))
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
        return Inputs(x.to(self.dtype), *self.recorded(group.rank, variant, device))

    def recorded(
        self, rank: int, variant: int, device: torch.device
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """A rank's ids and weights."""
        assert self.routing is not None
        layers, recorded, _ = self.routing.ids.shape
        chosen = variant % layers, (rank * self.tokens + np.arange(self.tokens)) % recorded
        ids = torch.from_numpy(self.routing.ids[chosen]).to(device)
        return ids, torch.from_numpy(self.routing.weights[chosen]).to(device)

    def expert_weights(self, expert: int, device: torch.device) -> dict[str, torch.Tensor]:
        """By the names of the parameters of `ep.Experts`."""
        generator = torch.Generator(device).manual_seed(expert)

        def uniform(bound: float, *shape: int) -> torch.Tensor:
            values = torch.empty(shape, device=device, dtype=self.dtype)
            return values.uniform_(-bound, bound, generator=generator)

        hidden, inner = self.model.hidden, self.model.intermediate
        weights = {
            "gate_up_proj": uniform((3 / hidden) ** 0.5, 2 * inner, hidden),
            "down_proj": uniform((3 / inner) ** 0.5, hidden, inner),
        }
        if self.model.bias:
            weights["gate_up_proj_bias"] = uniform(0.5, 2 * inner)
            weights["down_proj_bias"] = uniform(0.5, hidden)
        return weights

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
        device, model = exchange.group.device, self.model
        experts = ep.Experts(
            exchange,
            model.intermediate,
            activation=model.activation,
            bias=model.bias,
            device="meta",
        ).to_empty(device=device)
        for local, expert in enumerate(exchange.local_experts):
            for name, value in self.expert_weights(expert, device).items():
                experts.get_parameter(name)[local] = value
        return experts

    def reference(self, inputs: Inputs) -> torch.Tensor:
        """The layer in one process, in f32 and plain torch, one expert at a time."""
        out = torch.zeros_like(inputs.x, dtype=torch.float32)
        for expert in inputs.ids[inputs.ids >= 0].unique().tolist():
            tokens, slots = torch.where(inputs.ids == expert)
            weights = self.expert_weights(expert, out.device)
            rows = plain_feed_forward(inputs.x[tokens], weights, self.model.activation)
            out.index_add_(0, tokens, rows * inputs.weights[tokens, slots, None])
        return out


def plain_feed_forward(
    x: torch.Tensor, weights: dict[str, torch.Tensor], activation: str
) -> torch.Tensor:
    """One expert, in f32."""
    wide = {name: value.float() for name, value in weights.items()}
    gate_up = F.linear(x.float(), wide["gate_up_proj"], wide.get("gate_up_proj_bias"))
    inner = PLAIN_ACTIVATIONS[activation](*gate_up.chunk(2, dim=-1))
    return F.linear(inner, wide["down_proj"], wide.get("down_proj_bias"))


def relative_error(result: torch.Tensor, expected: torch.Tensor) -> float:
    """Of the worst token, so that one wrong row cannot hide among thousands. NaN counts as inf."""
    errors = (result.float() - expected).norm(dim=1) / expected.norm(dim=1).clamp_min(1e-30)
    return float(errors.nan_to_num(nan=float("inf"), posinf=float("inf")).max())
