"""Expert layers in plain torch and one process. They share no code with what they check."""

from collections.abc import Callable, Iterable, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

Weights = Mapping[str, Tensor]  # one expert's, by the names of the parameters of `ep.Experts`


def clamped_glu(gate: Tensor, up: Tensor, alpha: float = 1.702, limit: float = 7.0) -> Tensor:
    gate = gate.clamp(max=limit)
    return gate * (alpha * gate).sigmoid() * (up.clamp(-limit, limit) + 1)


ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    "swiglu": lambda gate, up: F.silu(gate) * up,
    "geglu": lambda gate, up: F.gelu(gate) * up,
    "geglu_tanh": lambda gate, up: F.gelu(gate, approximate="tanh") * up,
    "clamped_glu": clamped_glu,
    "clamped_swiglu": lambda gate, up: F.silu(gate.clamp(max=7)) * up.clamp(-7, 7),
    "situ": lambda gate, up: 4 * (gate / 4).tanh() * gate.sigmoid() * 25 * (up / 25).tanh(),
    "relu2": lambda up: up.relu() ** 2,
}


def expert(weights: Weights, x: Tensor, activation: Callable[..., Tensor]) -> Tensor:
    """In the dtype of `x`."""
    own = {name: value.to(x.dtype) for name, value in weights.items()}
    up, parts = ("up_proj", 1) if "up_proj" in own else ("gate_up_proj", 2)
    inner = activation(*F.linear(x, own[up], own.get(f"{up}_bias")).chunk(parts, -1))
    return F.linear(inner, own["down_proj"], own.get("down_proj_bias"))


def layer(
    experts: Iterable[tuple[int, Weights]],
    x: Tensor,
    ids: Tensor,
    topk_weights: Tensor,
    activation: Callable[..., Tensor],
) -> Tensor:
    """In the dtype of `x`. `experts` has numbers and weights, which need not all exist at once."""
    out = torch.zeros_like(x)
    for number, weights in experts:
        tokens, slots = torch.where(ids == number)
        rows = expert(weights, x[tokens], activation)
        out.index_add_(0, tokens, rows * topk_weights[tokens, slots, None].to(x.dtype))
    return out


def relative_error(result: Tensor, expected: Tensor) -> float:
    """Of the worst row, so that one wrong token cannot hide among thousands. NaN counts as inf."""
    result, expected = result.detach().float(), expected.detach().float()
    errors = (result - expected).norm(dim=1) / expected.norm(dim=1).clamp_min(1e-30)
    return float(errors.nan_to_num(torch.inf, torch.inf).max()) if len(errors) else 0.0
