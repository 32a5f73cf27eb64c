"""Importing this registers "ep" as transformers' `experts_implementation` and `ep_implementation`.

The first runs a rank's experts on ep's GEMMs. The second moves the tokens between ranks.
"""

from typing import TYPE_CHECKING, Any

from ep.compat.dtensors import clip_grad_norm_
from ep.compat.transformers.exchanges import close, configure
from ep.compat.transformers.registries import register as _register

if TYPE_CHECKING:
    from ep.compat.transformers.trainer import Trainer

__all__ = ["Trainer", "clip_grad_norm_", "close", "configure"]

_register()


def __getattr__(name: str) -> Any:
    if name != "Trainer":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ep.compat.transformers.trainer import Trainer  # it takes seconds, and needs accelerate

    return Trainer
