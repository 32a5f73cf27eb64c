"""GPU tensors inside shared segments.

Each segment is a torch memory pool, so `record_stream` works as on any tensor, and torch uses its
free blocks rather than run out of memory. torch frees a pool's memory only with the whole pool.
"""

import functools
import os
import threading
import time
from collections.abc import Callable
from typing import Any

import torch

from ep import _core
from ep._base import backends, streams

# torch keeps blocks up to the first size in segments of the second, and others in larger ones.
_SMALL_BLOCK = 1 << 20
_SMALL_SEGMENT = 2 << 20
_SMALLEST_LARGE_SEGMENT = 10 << 20
_PROBES = 4
_PROBE_SECONDS = 0.002

# torch aborts the process if a pool is destroyed while any thread allocates from another.
_pool_lock = threading.RLock()


def is_supported() -> bool:
    uncached = any(
        os.environ.get(f"PYTORCH_NO_{name}_MEMORY_CACHING") == "1" for name in ("CUDA", "HIP")
    )
    return torch.cuda.get_allocator_backend() == "native" and not uncached


@functools.cache
def _pluggable_allocator(platform: str) -> Any:
    """Kept for good: torch frees blocks through it after their pool has gone."""
    path = str(backends.library_path(platform))
    return torch.cuda.memory.CUDAPluggableAllocator(path, "ep_pool_allocate", "ep_pool_release")


def _from_pool(
    pool: torch.cuda.MemPool, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> torch.Tensor | None:
    with _pool_lock:
        return _core.empty_in_pool(shape, dtype, device.index, pool.id)


class GpuHeap:
    def __init__(
        self,
        backend: _core.Backend,
        pool: torch.cuda.MemPool,
        segment: _core.Segment,
        blocks: list[int],
        device: torch.device,
    ) -> None:
        self.segment = segment
        self._backend = backend
        self._pool = pool
        self._blocks = blocks  # that fill it
        self._device = device
        self._stream = streams.current(device.index)

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor | None:
        return _from_pool(self._pool, shape, dtype, self._device)

    def is_idle(self) -> bool:
        """Only torch knows the blocks that it has borrowed, or holds for `record_stream`."""
        with streams.Using(self._stream):
            blocks = [self.allocate((size,), torch.uint8) for size in self._blocks]
        return all(block is not None for block in blocks)

    def release(self) -> Callable[[], bool]:
        with _pool_lock:
            del self._pool
        backend, segment, last_use = self._backend, self.segment, self._stream.record_event()

        def has_finished() -> bool:
            if not last_use.query():
                return False
            if backend.pool_segment(segment.pointer) is None:  # or torch has borrowed a block since
                segment.mark_idle()
            return True

        return has_finished


class GpuHeaps:
    granularity = _SMALL_SEGMENT

    def __init__(self, backend: _core.Backend, device: torch.device) -> None:
        self._backend = backend
        self._device = device
        self._empty_pool: torch.cuda.MemPool | None = None  # outlives a failure

    def size_class(self, size: int, stream: int) -> tuple[int, bool]:
        """torch reuses a block only on its own stream."""
        return stream, size <= _SMALL_BLOCK

    def segment_size(self, size: int, wanted: int) -> int:
        return _SMALL_SEGMENT if size <= _SMALL_BLOCK else max(wanted, _SMALLEST_LARGE_SEGMENT)

    def create(self, size: int) -> GpuHeap | None:
        if self._empty_pool is None:
            allocator = _pluggable_allocator(backends.platform_of(self._device)).allocator()
            with torch.cuda.device(self._device):
                self._empty_pool = torch.cuda.MemPool(allocator, use_on_oom=True)
        blocks = [_SMALL_BLOCK] * 2 if size == _SMALL_SEGMENT else [size]
        self._backend.let_pool_grow(True)
        try:
            # Dropped at once, this leaves a free segment that torch then splits.
            first = _from_pool(self._empty_pool, (blocks[0],), torch.uint8, self._device)
        finally:
            self._backend.let_pool_grow(False)
        if first is None or (segment := self._backend.pool_segment(first.data_ptr())) is None:
            return None
        pool, self._empty_pool = self._empty_pool, None
        return GpuHeap(self._backend, pool, segment, blocks, self._device)

    def can_release(self) -> bool:
        """Not while the program allocates from a pool of its own, or captures a graph.

        torch cannot be asked, but only then does it never reuse a block after `record_stream`.
        """
        with _pool_lock:
            return any(self._reuses_a_recorded_block() for _ in range(_PROBES))

    def _reuses_a_recorded_block(self) -> bool:
        other = torch.cuda.Stream(self._device)
        if other == streams.current(self._device.index) or not other.query():
            return False
        block = torch.empty(1, dtype=torch.uint8, device=self._device)
        block.record_stream(other)
        pointer, deadline = block.data_ptr(), time.monotonic() + _PROBE_SECONDS
        del block
        while not other.query() and time.monotonic() < deadline:
            pass
        return torch.empty(1, dtype=torch.uint8, device=self._device).data_ptr() == pointer
