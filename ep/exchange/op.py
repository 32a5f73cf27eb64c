"""A torch.library op that eager code calls directly.

The dispatcher and its autograd wrapper cost several times what a static call does, so they are
used only when something watches: a compiler, or a mode such as selective checkpointing.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ep._base import torch_private
from ep._base.errors import Error, InputError

_library = torch.library.Library("ep", "FRAGMENT")
_Function = Callable[..., Any]


def is_watched() -> bool:
    return is_compiling() or torch_private.dispatch_modes() > 0


def is_recorded() -> bool:
    """Whether autograd or anything else must see a call."""
    return torch.is_grad_enabled() or is_watched()


def refuse_transforms() -> None:
    if not is_compiling() and torch_private.is_transformed():
        raise InputError(
            "ep cannot run under torch.func's transforms, since its calls involve other ranks; use"
            " backward() or torch.autograd.grad"
        )


def only_wanted(ctx: Any, *leading: Tensor | None) -> tuple[Tensor | None, ...]:
    """A gradient for each of an op's inputs, from those of the first few."""
    wanted = ctx.needs_input_grad
    kept = [gradient if needs else None for gradient, needs in zip(leading, wanted, strict=False)]
    return *kept, *(None,) * (len(wanted) - len(kept))


def _no_second_derivative(ctx: Any, *gradients: Tensor) -> NoReturn:
    raise Error(
        "ep has no second derivatives, and none of combine_weights, which is a backward pass itself"
    )


class Op:
    """A compiler keeps the calls of `collective` ops in their order."""

    def __init__(
        self, schema: str, kernel: _Function, fake: _Function, *, collective: bool = False
    ) -> None:
        def traced(*inputs: Any) -> Any:
            if collective:
                torch_private.keep_order_in_inductor(self.overload)
            return fake(*inputs)

        self._name = _library.define(schema, tags=[torch.Tag.pt2_compliant_tag])
        self.kernel = kernel
        self.overload = getattr(torch.ops.ep, self._name).default
        _library.impl(self._name, kernel, "CompositeExplicitAutograd")
        torch.library.register_fake(self.overload, traced, lib=_library)
        # Or a compiler drops a call whose result is empty or unused.
        torch.fx.node.has_side_effect(self.overload)

    def set_gradient(
        self,
        backward: _Function = _no_second_derivative,
        set_up: _Function | None = None,
        results: int | None = None,
    ) -> None:
        """If only the first few `results` are for the caller, eager code is spared the others."""
        torch.library.register_autograd(self.overload, backward, setup_context=set_up, lib=_library)

        def forward(ctx: Any, *inputs: Any) -> Any:
            output = self.kernel(*inputs)
            if set_up is not None:
                set_up(ctx, inputs, output)
            return output if results is None else output[:results]

        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        function = type(f"ep_{self._name}", (torch.autograd.Function,), methods)
        self._apply = torch_private.bare_apply(function)

    def __call__(self, *inputs: Any) -> Any:
        if is_compiling() or torch_private.dispatch_modes():
            return self.overload(*inputs)
        if torch_private.is_transformed():
            refuse_transforms()
        return self._apply(*inputs) if torch.is_grad_enabled() else self.kernel(*inputs)
