"""The private names of torch that ep needs. tests/test_torch_private.py fails if one moves."""

from collections.abc import Callable

import torch

_Shape = tuple[int, ...]
_Allocator = Callable[[_Shape, _Shape, torch.dtype], torch.Tensor]

# What inductor's code allocates with, in half the time of `torch.empty`. They take a shape,
# strides and a type, and use the current device. No mode sees them.
empty_on_cpu: _Allocator = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
empty_on_gpu: _Allocator = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
# A build of torch without GPUs lacks it.
current_gpu: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
