"""Checks on the tensors that callers pass, and their conversion to what the kernels take."""

from collections.abc import Collection

import torch

from ep.errors import InputError

_VECTOR_BYTES = 16


def require_tensor(
    name: str,
    value: object,
    shape: tuple[int | str, ...],
    dtypes: Collection[torch.dtype] | None,
    device: torch.device,
) -> torch.Tensor:
    """A name in `shape` matches any length, and `dtypes=None` any float type."""
    if not isinstance(value, torch.Tensor):
        raise InputError(f"{name} is a {type(value).__name__}; it must be a tensor")
    if value.layout is not torch.strided or value.is_nested or hasattr(value, "__tensor_flatten__"):
        raise InputError(f"{name} is a sparse, nested or wrapper tensor; it must be a plain one")
    if value.device != device:
        raise InputError(f"{name} is on {value.device}; it must be on {device}")
    if not (value.dtype.is_floating_point if dtypes is None else value.dtype in dtypes):
        wanted = "a float type" if dtypes is None else " or ".join(map(str, dtypes))
        raise InputError(f"{name} has dtype {value.dtype}; it must be {wanted}")
    found = value.shape
    if len(found) != len(shape) or any(
        want != have and not isinstance(want, str) for want, have in zip(shape, found, strict=True)
    ):
        wanted = ", ".join(map(str, shape))
        raise InputError(f"{name} has shape {list(found)}; it must be [{wanted}]")
    return value


def is_kernel_ready(rows: torch.Tensor, *, gaps: bool = False) -> bool:
    """Whether the kernels can take these rows as they lie. `gaps` allows any row stride."""
    if rows.is_neg() or not (rows.stride(1) == 1 if gaps else rows.is_contiguous()):
        return False
    if rows.shape[1] * rows.itemsize % _VECTOR_BYTES:
        return True  # such rows are moved element by element
    return (rows.data_ptr() | rows.stride(0) * rows.itemsize) % _VECTOR_BYTES == 0


def kernel_ready(rows: torch.Tensor, *, gaps: bool = False) -> torch.Tensor:
    if is_kernel_ready(rows, gaps=gaps):
        return rows
    return rows.detach().clone(memory_format=torch.contiguous_format)


def as_f32(weights: torch.Tensor | None) -> torch.Tensor | None:
    return None if weights is None else weights.detach().float().resolve_neg().contiguous()


def pointer(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()
