"""Activations map the first product, [rows, 2I] with the gate first, to [rows, I], row by row."""

from collections.abc import Callable

import torch
import torch.nn.functional as F

from ep.errors import InputError
from ep.exchange.tensors import require_tensor

Activation = Callable[[torch.Tensor], torch.Tensor]


def swiglu(gate_up: torch.Tensor) -> torch.Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return F.silu(gate) * up


def geglu(gate_up: torch.Tensor) -> torch.Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return F.gelu(gate) * up


_BY_NAME: dict[str, Activation] = {"swiglu": swiglu, "geglu": geglu}


def find_activation(activation: str | Activation) -> Activation:
    if callable(activation):
        return activation
    if not isinstance(activation, str) or activation not in _BY_NAME:
        names = ", ".join(map(repr, _BY_NAME))
        raise InputError(f"activation is {activation!r}; it must be {names} or a function")
    return _BY_NAME[activation]


def activate(
    activation: Activation, gate_up: torch.Tensor, valid_rows: torch.Tensor | None = None
) -> torch.Tensor:
    """The result in `gate_up`'s dtype. Rows from `valid_rows` on may hold anything, even NaN."""
    if activation is swiglu or activation is geglu:
        return activation(gate_up)
    rows, width = gate_up.shape
    valid = None
    if valid_rows is not None:
        # The gradient of a parameter in the caller's function is a sum over all rows. Surplus rows
        # get a zero gradient, and ones as input, since many functions have no derivative at zero.
        valid = (torch.arange(rows, device=gate_up.device) < valid_rows)[:, None]
        gate_up = torch.where(valid, gate_up, 1)
    result = require_tensor(
        "the activation's result", activation(gate_up), (rows, width // 2), None, gate_up.device
    ).to(gate_up.dtype)
    return result if valid is None else torch.where(valid, result, 0)
