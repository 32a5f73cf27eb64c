"""Checks on the tensors that callers pass."""

import torch

from ep._base import torch_private
from ep._base.errors import InputError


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
    found = value.shape
    fits = len(found) == len(shape)
    if fits and torch.compiler.is_compiling():
        for want, have in zip(shape, found, strict=True):
            if want is not None:
                torch_private.check(want == have)  # a size may be known only when the code runs
    elif fits and found != shape:
        for dim, want in enumerate(shape):
            fits &= want is None or want == found[dim]
    if not fits:
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise InputError(f"{name} has shape {list(found)}; it must be [{wanted}]")
    return value


def overlap(first: torch.Tensor, second: torch.Tensor | None) -> bool:
    def end(tensor: torch.Tensor) -> int:
        last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
        return tensor.data_ptr() + (last + 1) * tensor.itemsize

    if second is None or first.numel() == 0 or second.numel() == 0:
        return False
    return first.data_ptr() < end(second) and second.data_ptr() < end(first)
