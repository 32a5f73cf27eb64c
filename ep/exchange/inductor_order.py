"""Makes inductor keep the calls in the order in which they were issued.

It orders ops by their data alone, and drops the edges that run through an idle rank's empty
tensors. That rank would then pair its calls wrongly with its peers'.
"""

import functools
from collections.abc import Callable
from typing import Any

_ordered: set[Any] = set()


@functools.cache
def keep_order(ops: tuple[Any, ...]) -> None:
    """Imports inductor, which is slow, so this waits until something is traced."""
    from torch._inductor import ir, lowering
    from torch._inductor.virtualized import V

    def after_the_last_call(fallback: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(fallback)
        def lower(*args: Any, **kwargs: Any) -> Any:
            result = fallback(*args, **kwargs)
            calls = (
                node
                for node in reversed(V.graph.operations)
                if isinstance(node, ir.FallbackKernel) and node.op_overload in _ordered
            )
            own, previous = next(calls), next(calls, None)
            if previous is not None:
                V.graph.additional_buffer_deps[own.get_operation_name()].add(previous.get_name())
            return result

        return lower

    _ordered.update(ops)
    for op in ops:
        lowering.make_fallback(op, lowering.constrain_to_fake_tensors, warn=False)
        lowering.lowerings[op] = after_the_last_call(lowering.lowerings[op])
