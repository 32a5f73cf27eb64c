"""Ordinary uninitialised tensors, made in less time than `torch.empty` takes."""

from collections.abc import Callable

import torch

Shape = tuple[int, ...]
Allocator = Callable[[Shape, Shape, torch.dtype], torch.Tensor]

# What inductor's code allocates with. It takes the current device, and no mode sees it.
_quick_empty: Allocator = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]


def _is_quick(device: torch.device) -> bool:
    return (
        device.type == "cuda"
        and not torch._C._len_torch_dispatch_stack()
        and torch._C._cuda_getDevice() == device.index
    )


def allocator(device: torch.device) -> Allocator:
    """For using at once. It takes a shape, strides and a type."""
    if _is_quick(device):
        return _quick_empty
    return lambda *layout: torch.empty_strided(*layout[:2], dtype=layout[2], device=device)


def empty(shape: Shape, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    if not _is_quick(device):
        return torch.empty(shape, dtype=dtype, device=device)
    strides: Shape = (1,)
    for size in shape[:0:-1]:
        strides = (strides[0] * (size or 1), *strides)
    return _quick_empty(tuple(shape), strides, dtype)
