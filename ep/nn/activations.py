"""Activations map the first product, [rows, 2I] with the gate first, to [rows, I]."""

from collections.abc import Callable

import torch
import torch.nn.functional as F

from ep.errors import InputError

Activation = Callable[[torch.Tensor], torch.Tensor]


def swiglu(gate_up: torch.Tensor) -> torch.Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return F.silu(gate).mul_(up)


def geglu(gate_up: torch.Tensor) -> torch.Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return F.gelu(gate).mul_(up)


_BY_NAME: dict[str, Activation] = {"swiglu": swiglu, "geglu": geglu}


def find_activation(activation: str | Activation) -> Activation:
    if callable(activation):
        return activation
    if not isinstance(activation, str) or activation not in _BY_NAME:
        names = ", ".join(map(repr, _BY_NAME))
        raise InputError(f"activation is {activation!r}; it must be {names} or a function")
    return _BY_NAME[activation]
