"""Makes a `GradScaler` skip a step on all ranks.

DTensor shares an overflow only along the placements of the first gradient. If that one is
replicated, an overflow in one rank's experts would stay on that rank.
"""

import functools
from typing import Any

import torch
from torch.distributed.tensor import DTensor

_UNSCALE = torch.ops.aten._amp_foreach_non_finite_check_and_unscale_.default


@functools.cache
def share_overflows() -> None:
    handlers: Any = DTensor._op_dispatcher._custom_op_handlers
    unscale = handlers[_UNSCALE]

    def by_placements(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        alike: dict[tuple[bool, ...], list[DTensor]] = {}
        for grad in args[0]:
            alike.setdefault(tuple(p.is_replicate() for p in grad.placements), []).append(grad)
        for grads in alike.values():
            unscale(op, (grads, *args[1:]), kwargs)

    handlers[_UNSCALE] = by_placements
