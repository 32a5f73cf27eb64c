"""Makes a backward pass through the library fail loudly, rather than lose gradients."""

from typing import Any, NoReturn, cast

import torch

from ep.errors import Error


class _ForwardOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: list[torch.Tensor], *inputs: torch.Tensor | None) -> torch.Tensor:
        return result[0]  # boxed, or autograd would hand back a view

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> NoReturn:
        raise Error("this version of ep computes no gradients; detach its results")


def forward_only(result: torch.Tensor, *inputs: torch.Tensor | None) -> torch.Tensor:
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in inputs):
        return cast(torch.Tensor, _ForwardOnly.apply([result], *inputs))
    return result
