"""Checks on the tensors that callers pass, and their conversion to what the kernels take."""

import torch

from ep._base import streams
from ep._base.errors import InputError

VECTOR_BYTES = 16


def require_tensor(
    name: str,
    value: object,
    shape: tuple[int | None, ...],
    dtypes: tuple[torch.dtype, ...] | None,
    device: torch.device,
) -> torch.Tensor:
    """None in `shape` matches any length, and `dtypes=None` any float type."""
    if not isinstance(value, torch.Tensor):
        raise InputError(f"{name} is a {type(value).__name__}; it must be a tensor")
    if value.layout is not torch.strided or value.is_nested or hasattr(value, "__tensor_flatten__"):
        raise InputError(f"{name} is a sparse, nested or wrapper tensor; it must be a plain one")
    if value.device != device:
        raise InputError(f"{name} is on {value.device}; it must be on {device}")
    if not (value.dtype.is_floating_point if dtypes is None else value.dtype in dtypes):
        wanted = "a float type" if dtypes is None else " or ".join(map(str, dtypes))
        raise InputError(f"{name} has dtype {value.dtype}; it must be {wanted}")
    if not _has_shape(value.shape, shape):
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise InputError(f"{name} has shape {list(value.shape)}; it must be [{wanted}]")
    return value


def _has_shape(found: torch.Size, shape: tuple[int | None, ...]) -> bool:
    if len(found) != len(shape):
        return False
    if torch.compiler.is_compiling():
        for want, have in zip(shape, found, strict=True):
            if want is not None:
                torch._check(want == have)  # a size may be known only when the code runs
        return True
    if None not in shape:
        return found == shape
    for want, have in zip(shape, found, strict=True):
        if want is not None and want != have:
            return False
    return True


def is_kernel_ready(rows: torch.Tensor, *, gaps: bool = False) -> bool:
    """Whether the kernels can take these rows as they lie. `gaps` allows any row stride."""
    if rows.is_neg():
        return False
    row_bytes = step = rows.shape[-1] * rows.itemsize
    if not rows.is_contiguous():
        if not gaps or rows.stride(1) != 1:
            return False
        step = rows.stride(0) * rows.itemsize
    # Rows that are no whole number of vectors move two bytes at a time, if their length is even.
    unit = VECTOR_BYTES if row_bytes % VECTOR_BYTES == 0 else 2 - row_bytes % 2
    return (rows.data_ptr() | step) % unit == 0


def kernel_ready(rows: torch.Tensor, *, gaps: bool = False) -> torch.Tensor:
    if is_kernel_ready(rows, gaps=gaps):
        return rows
    return rows.detach().clone(memory_format=torch.contiguous_format)


def as_f32(weights: torch.Tensor) -> torch.Tensor:
    if weights.dtype is torch.float32 and weights.is_contiguous() and not weights.is_neg():
        return weights
    return weights.detach().float().resolve_neg().contiguous()


def pointer(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def overlap(first: torch.Tensor, second: torch.Tensor | None) -> bool:
    def end(tensor: torch.Tensor) -> int:
        last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
        return tensor.data_ptr() + (last + 1) * tensor.itemsize

    if second is None or first.numel() == 0 or second.numel() == 0:
        return False
    return first.data_ptr() < end(second) and second.data_ptr() < end(first)


def mark_stream(plan: torch.Tensor, stream: int) -> None:
    """Notes where a route was allocated, for `protect_route`."""
    plan._ep_stream = stream  # type: ignore[attr-defined]


def protect_route(plan: torch.Tensor, arrivals: torch.Tensor, stream: int) -> None:
    """Callers cannot be expected to call `record_stream` on a route's tensors."""
    if getattr(plan, "_ep_stream", None) != stream and plan.is_cuda:
        current = streams.current(plan.device.index)
        plan.record_stream(current)
        arrivals.record_stream(current)
