"""Activations map the first GEMM's [rows, 2I], or without a gate [rows, I], to [rows, I]."""

from collections.abc import Callable

import torch

from ep._base.errors import InputError
from ep.exchange.tensors import require_tensor
from ep.gemm.activations import KINDS, Activation

Function = Callable[[torch.Tensor], torch.Tensor]

_BY_NAME = {kind: Activation(kind) for kind in KINDS}


def find_activation(activation: str | Function) -> Function:
    if callable(activation):
        return activation
    if not isinstance(activation, str) or activation not in _BY_NAME:
        names = ", ".join(map(repr, _BY_NAME))
        raise InputError(
            f"activation is {activation!r}; it must be {names}, an ep.gemm.Activation or a function"
        )
    return _BY_NAME[activation]


def is_gated(activation: Function) -> bool:
    return not isinstance(activation, Activation) or activation.gated


def up_projection(activation: Function, intermediate: int) -> tuple[str, int]:
    """The first projection's name, as transformers has it, and its outputs."""
    return ("gate_up_proj", 2 * intermediate) if is_gated(activation) else ("up_proj", intermediate)


def activate(
    activation: Function, values: torch.Tensor, width: int, valid_rows: torch.Tensor | None = None
) -> torch.Tensor:
    """[rows, width] in the values' dtype. Rows from `valid_rows` on may hold anything, even NaN."""
    if type(activation) is Activation:
        return activation.in_own_dtype(values)
    rows, valid = values.shape[0], None
    if valid_rows is not None:
        # The gradient of a parameter in the caller's function is a sum over all rows. Surplus rows
        # get a zero gradient, and ones as input, since many functions have no derivative at zero.
        valid = (torch.arange(rows, device=values.device) < valid_rows)[:, None]
        values = torch.where(valid, values, 1)
    result = require_tensor(
        "the activation's result", activation(values), (rows, width), None, values.device
    ).to(values.dtype)
    return result if valid is None else torch.where(valid, result, 0)
