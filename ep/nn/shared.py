"""The expert that every token passes through. H hidden, I intermediate."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

from ep.exchange.exchange import Exchange
from ep.nn import arguments, data_parallel
from ep.nn.activations import Function, activate, find_activation, up_projection
from ep.nn.precision import DefaultDtype


class SharedExpert(DefaultDtype):
    """One feed-forward network, copied on every rank. Its parameters are named as in `Experts`."""

    def __init__(
        self,
        exchange: Exchange,
        intermediate: int,
        *,
        activation: str | Function,
        bias: bool,
        device: arguments.Device,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__(exchange, dtype)
        self.hidden, self.intermediate = exchange.hidden, intermediate
        # Checkpoint formats refuse a module's parameters under two names.
        own = copy.deepcopy(activation) if isinstance(activation, nn.Module) else activation
        self.activation = find_activation(own)

        def parameter(*shape: int) -> nn.Parameter:
            return arguments.empty_parameter(exchange, shape, device, dtype)

        self._up, outputs = up_projection(self.activation, intermediate)
        self._up_bias = f"{self._up}_bias"
        self.register_parameter(self._up, parameter(outputs, self.hidden))
        self.down_proj = parameter(self.hidden, intermediate)
        self.register_parameter(self._up_bias, parameter(outputs) if bias else None)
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
        up = _linear(x, getattr(self, self._up), getattr(self, self._up_bias))
        inner = activate(self.activation, up, self.intermediate)
        return _linear(inner, self.down_proj, self.down_proj_bias)

    def extra_repr(self) -> str:
        return f"hidden={self.hidden}, intermediate={self.intermediate}"


def _linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return F.linear(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))
