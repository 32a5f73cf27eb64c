"""The expert that every token passes through. H hidden, I intermediate."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

from ep.exchange.exchange import Exchange
from ep.nn import arguments, data_parallel
from ep.nn.activations import Activation, activate, find_activation


class SharedExpert(nn.Module):
    """One gated feed-forward, copied on every rank: `gate_up_proj` [2I, H], `down_proj` [H, I]."""

    def __init__(
        self,
        exchange: Exchange,
        intermediate: int,
        *,
        activation: str | Activation,
        bias: bool,
        device: arguments.Device,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        self.hidden, self.intermediate = exchange.hidden, intermediate
        # Checkpoint formats refuse a module's parameters under two names.
        own = copy.deepcopy(activation) if isinstance(activation, nn.Module) else activation
        self.activation = find_activation(own)

        def parameter(*shape: int) -> nn.Parameter:
            return arguments.empty_parameter(exchange, shape, device, dtype)

        self.gate_up_proj = parameter(2 * intermediate, self.hidden)
        self.down_proj = parameter(self.hidden, intermediate)
        self.gate_up_proj_bias = parameter(2 * intermediate) if bias else None
        self.down_proj_bias = parameter(self.hidden) if bias else None
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """As `nn.Linear` does."""
        for name, parameter in self.named_parameters(recurse=False):
            bound = (self.intermediate if name.startswith("down") else self.hidden) ** -0.5
            with data_parallel.filling(parameter) as whole:
                whole.uniform_(-bound, bound)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        gate_up = _linear(x, self.gate_up_proj, self.gate_up_proj_bias)
        return _linear(activate(self.activation, gate_up), self.down_proj, self.down_proj_bias)

    def extra_repr(self) -> str:
        return f"hidden={self.hidden}, intermediate={self.intermediate}"


def _linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return F.linear(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))
