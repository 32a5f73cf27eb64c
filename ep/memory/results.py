"""Allocators of peer-visible tensors: one for the CPU, one for GPUs."""

import functools
import gc
from collections.abc import Callable
from typing import Any, Protocol

import torch

from ep import _core, backends
from ep.memory.host_heap import HostHeap

_SMALL_BLOCK = 1 << 20  # torch keeps blocks up to this size in segments of their own
_SMALLEST_SEGMENT = 2 << 20
_SMALLEST_LARGE_SEGMENT = 20 << 20


class ResultAllocator(Protocol):
    def allocate(
        self, shape: tuple[int, int], dtype: torch.dtype, room: int
    ) -> torch.Tensor | None:
        """None if the tensor would need more than `room` bytes of new segments."""


def _with_headroom(size: int, largest: int, room: int) -> int:
    """Segments are never given back, so they grow in steps that keep their number small."""
    return min(max(size * 5 // 4, largest * 3 // 2, _SMALLEST_SEGMENT), room)


class HostAllocator:
    def __init__(self, backend: _core.Backend, on_segment: Callable[[_core.Segment], None]) -> None:
        self._heap = HostHeap(backend)
        self._on_segment = on_segment
        self._largest = 0

    def allocate(
        self, shape: tuple[int, int], dtype: torch.dtype, room: int
    ) -> torch.Tensor | None:
        size = shape[0] * shape[1] * dtype.itemsize
        if not self._heap.has_room(size):
            if size > room:
                return None
            segment = self._heap.grow(_with_headroom(size, min(self._largest, 8 * size), room))
            self._largest = max(self._largest, segment.size)
            self._on_segment(segment)
        return self._heap.allocate(shape, dtype)


@functools.cache
def _pluggable_allocator(platform: str) -> Any:
    """Kept for good: torch frees blocks through it after their pool has gone."""
    path = str(backends.library_path(platform))
    return torch.cuda.memory.CUDAPluggableAllocator(path, "ep_pool_allocate", "ep_pool_release")


class GpuAllocator:
    """A torch memory pool, so that `record_stream` and the rest work as on any tensor."""

    def __init__(
        self,
        backend: _core.Backend,
        on_segment: Callable[[_core.Segment], None],
        device: torch.device,
    ) -> None:
        self._backend = backend
        self._on_segment = on_segment
        self._device = device
        self._known: set[int] = set()
        self._largest = 0
        with torch.cuda.device(device):
            allocator = _pluggable_allocator(backends.platform_of(device)).allocator()
            self._pool = torch.cuda.MemPool(allocator)

    def allocate(
        self, shape: tuple[int, int], dtype: torch.dtype, room: int
    ) -> torch.Tensor | None:
        size = shape[0] * shape[1] * dtype.itemsize
        if max(size, _SMALLEST_LARGE_SEGMENT) > room:
            return self._from_pool(shape, dtype) if self._has_free_block(size) else None
        if size > max(self._largest, _SMALL_BLOCK):
            # Dropped at once, this leaves a free segment that torch then splits.
            self._from_pool((_with_headroom(size, self._largest, room), 1), torch.uint8)
        return self._from_pool(shape, dtype)

    def _from_pool(self, shape: tuple[int, int], dtype: torch.dtype) -> torch.Tensor:
        # A collection could destroy another pool, which torch forbids while this one is in use.
        collecting = gc.isenabled()
        gc.disable()
        try:
            with torch.cuda.use_mem_pool(self._pool, self._device):
                tensor = torch.empty(shape, dtype=dtype, device=self._device)
        finally:
            if collecting:
                gc.enable()
        segment = self._backend.pool_segment(tensor.data_ptr())
        if segment is not None and segment.pointer not in self._known:
            self._known.add(segment.pointer)
            self._largest = max(self._largest, segment.size)
            self._on_segment(segment)
        return tensor

    def _has_free_block(self, size: int) -> bool:
        stream = backends.current_stream(self._device)
        kind = "small" if size <= _SMALL_BLOCK else "large"
        return any(
            block["state"] == "inactive" and block["size"] >= size
            for segment in self._pool.snapshot()
            if segment["stream"] == stream and segment["segment_type"] == kind
            for block in segment["blocks"]
        )
