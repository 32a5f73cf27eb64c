"""Keeps an f32 model from training 16-bit parameters that nobody has asked for."""

from collections.abc import Callable
from typing import NoReturn, Self

import torch
from torch import Tensor, nn

from ep._base.errors import InputError
from ep.exchange.exchange import Exchange


class DefaultDtype(nn.Module):
    """A layer whose parameters have the exchange's dtype, unless it is given one or is cast."""

    def __init__(self, exchange: Exchange, dtype: torch.dtype | None) -> None:
        super().__init__()
        is_narrower = exchange.dtype.itemsize < torch.get_default_dtype().itemsize
        self.has_default_dtype = dtype is None and is_narrower

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        if self.has_default_dtype and (first := next(self.parameters(), None)) is not None:
            trial = torch.empty(0, dtype=torch.float64, device=first.device)
            self.has_default_dtype = fn(trial).dtype is torch.float64
        super()._apply(fn, recurse)
        return self

    def promote(self, dtype: torch.dtype) -> None:
        for parameter in self.parameters():
            if parameter.requires_grad and parameter.dtype.itemsize < dtype.itemsize:
                parameter.grad, parameter.data = None, parameter.data.to(dtype)
        self.has_default_dtype = False

    def _require_master_weights(self, result: Tensor) -> None:
        """Raises in the backward pass from `result`, or in compiled code at once."""
        if not (
            self.has_default_dtype
            and result.requires_grad
            and self.training
            and torch.is_autocast_enabled("cuda" if result.is_cuda else "cpu")
        ):
            return
        narrow = [p.dtype for p in self.parameters() if p.requires_grad and p.dtype.itemsize < 4]

        def refuse(*_: object) -> NoReturn:
            raise InputError(
                f"{type(self).__name__} has {narrow[0]} parameters by default, and under autocast"
                " an f32 model's small updates would round away in them. Give it"
                f" dtype=torch.float32, or dtype={narrow[0]} if you want that"
            )

        if narrow:
            refuse() if torch.compiler.is_compiling() else result.register_hook(refuse)
