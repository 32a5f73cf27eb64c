"""Allocators of peer-visible tensors: one for the CPU, one for GPUs."""

import functools
import gc
import math
import os
import warnings
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from ep import _core, backends
from ep.memory import plain
from ep.memory.host_heap import HostHeap

_SMALL_BLOCK = 1 << 20  # torch keeps blocks up to this size in segments of their own
_BLOCK_ROUNDING = 512
_SMALLEST_SEGMENT = 2 << 20
_SMALLEST_LARGE_SEGMENT = 20 << 20


class ResultAllocator(Protocol):
    def allocate(
        self, shape: tuple[int, ...], dtype: torch.dtype, room: int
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
        self, shape: tuple[int, ...], dtype: torch.dtype, room: int
    ) -> torch.Tensor | None:
        size = math.prod(shape) * dtype.itemsize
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


@dataclass
class _Occupancy:
    """The live tensors of one segment of a pool.

    torch cannot be asked whether a block fits: a failed try takes 30 ms, and a snapshot of the
    pool is slow too, and can crash torch 2.11.
    """

    segment: _core.Segment  # held, so that its addresses cannot pass to one that peers do not know
    kind: tuple[int, bool]
    storages: "weakref.WeakValueDictionary[int, torch.UntypedStorage]" = field(
        default_factory=weakref.WeakValueDictionary
    )

    def largest_gap(self) -> int:
        largest, free_from = 0, self.segment.pointer
        for pointer, storage in sorted(self.storages.items()):
            if storage.data_ptr() == pointer:  # not since freed by resize_(0)
                largest = max(largest, pointer - free_from)
                free_from = pointer + -(-storage.nbytes() // _BLOCK_ROUNDING) * _BLOCK_ROUNDING
        return max(largest, self.segment.pointer + self.segment.size - free_from)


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
        self._occupancy: dict[int, _Occupancy] = {}
        self._largest = 0
        with torch.cuda.device(device):
            allocator = _pluggable_allocator(backends.platform_of(device)).allocator()
            self._pool = torch.cuda.MemPool(allocator)

    def allocate(
        self, shape: tuple[int, ...], dtype: torch.dtype, room: int
    ) -> torch.Tensor | None:
        size = math.prod(shape) * dtype.itemsize
        if max(size, _SMALLEST_LARGE_SEGMENT) > room:
            return self._from_pool(shape, dtype) if self._has_free_block(size) else None
        if size > max(self._largest, _SMALL_BLOCK):
            # Dropped at once, this leaves a free segment that torch then splits.
            self._from_pool((_with_headroom(size, self._largest, room), 1), torch.uint8)
        return self._from_pool(shape, dtype)

    def _from_pool(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        # A collection could destroy another pool, which torch forbids while this one is in use.
        collecting = gc.isenabled()
        gc.disable()
        try:
            with torch.cuda.use_mem_pool(self._pool, self._device.index):
                tensor = plain.empty(shape, dtype, self._device)
        finally:
            if collecting:
                gc.enable()
        segment = self._backend.pool_segment(tensor.data_ptr())
        if segment is not None:
            if segment.pointer not in self._occupancy:
                kind = self._kind(tensor.nbytes)
                self._occupancy[segment.pointer] = _Occupancy(segment, kind)
                self._largest = max(self._largest, segment.size)
                self._on_segment(segment)
            self._occupancy[segment.pointer].storages[tensor.data_ptr()] = tensor.untyped_storage()
        return tensor

    def _kind(self, size: int) -> tuple[int, bool]:
        """torch reuses a segment only on its own stream, and for blocks of its own class."""
        return backends.current_stream(self._device), size <= _SMALL_BLOCK

    def _has_free_block(self, size: int) -> bool:
        kind = self._kind(size)
        return any(o.kind == kind and o.largest_gap() >= size for o in self._occupancy.values())


def make_allocator(
    backend: _core.Backend, on_segment: Callable[[_core.Segment], None], device: torch.device
) -> ResultAllocator | None:
    if device.type == "cpu":
        return HostAllocator(backend, on_segment)
    uncached = any(
        os.environ.get(f"PYTORCH_NO_{name}_MEMORY_CACHING") == "1" for name in ("CUDA", "HIP")
    )
    if torch.cuda.get_allocator_backend() == "native" and not uncached:
        return GpuAllocator(backend, on_segment, device)
    warnings.warn(
        "ep: peer-visible results need torch's native caching allocator. Without it, all rows take"
        " a slower path with one more copy",
        RuntimeWarning,
        stacklevel=2,
    )
    return None
