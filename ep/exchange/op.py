"""A torch.library op that eager code calls directly.

The dispatcher and its autograd wrapper cost several times what a static call does, so they are
used only when something watches: a compiler, or a mode such as selective checkpointing.
"""

from collections.abc import Callable
from typing import Any

import torch

from ep._base.errors import InputError

_library = torch.library.Library("ep", "FRAGMENT")
_Function = Callable[..., Any]


def is_watched() -> bool:
    return torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() > 0


def is_recorded() -> bool:
    """Whether autograd or anything else must see a call."""
    return torch.is_grad_enabled() or is_watched()


def refuse_transforms() -> None:
    if not torch.compiler.is_compiling() and torch._C._are_functorch_transforms_active():
        raise InputError(
            "ep cannot run under torch.func's transforms, since its calls involve other ranks; use"
            " backward() or torch.autograd.grad"
        )


class Op:
    def __init__(self, schema: str, kernel: _Function, fake: _Function) -> None:
        self._name = _library.define(schema, tags=[torch.Tag.pt2_compliant_tag])
        self.kernel = kernel
        self.overload = getattr(torch.ops.ep, self._name).default
        _library.impl(self._name, kernel, "CompositeExplicitAutograd")
        torch.library.register_fake(self.overload, fake, lib=_library)
        # Or a compiler drops a call whose result is empty or unused.
        torch.fx.node.has_side_effect(self.overload)

    def set_gradient(self, backward: _Function, set_up: _Function | None = None) -> None:
        torch.library.register_autograd(self.overload, backward, setup_context=set_up, lib=_library)

        def forward(ctx: Any, *inputs: Any) -> Any:
            output = self.kernel(*inputs)
            if set_up is not None:
                set_up(ctx, inputs, output)
            return output

        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        self._function: Any = type(f"ep_{self._name}", (torch.autograd.Function,), methods)

    def __call__(self, *inputs: Any) -> Any:
        if is_watched():
            return self.overload(*inputs)
        refuse_transforms()
        return self._function.apply(*inputs) if torch.is_grad_enabled() else self.kernel(*inputs)
