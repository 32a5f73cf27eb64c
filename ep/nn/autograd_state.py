"""What autograd is doing now. torch has only private names for it."""

from collections.abc import Callable
from typing import Any

import torch


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_in_function() -> bool:
    """Within an autograd function's forward pass, as under reentrant checkpointing.

    Unlike `no_grad`, that also turns forward-mode gradients off.
    """
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def wanted_now(ctx: Any, is_tensor: list[bool]) -> list[bool]:
    """Which inputs this backward pass is for. `needs_input_grad` is the same for every pass."""
    edges = iter(ctx.next_functions)  # only tensors have one
    return [_will_run(next(edges)[0]) if has_edge else False for has_edge in is_tensor]


def _will_run(node: Any) -> bool:
    try:
        return node is not None and torch._C._will_engine_execute_node(node)
    except RuntimeError:  # its answer for a leaf that `torch.autograd.grad` was asked for
        return True
