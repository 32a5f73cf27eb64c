"""This rank's peer-visible memory: numbered segments for results, and for scratch."""

import math
import warnings
from collections.abc import Callable
from typing import TypeVar

import torch

from ep import _core
from ep._base.errors import Error
from ep.exchange.memory import gpu_heap
from ep.exchange.memory.host_heap import HostHeaps
from ep.exchange.memory.results import ArenaFull, ResultAllocator
from ep.exchange.memory.scratch import ScratchMemory
from ep.exchange.memory.segments import SegmentTable

_Made = TypeVar("_Made")
# The rest of the numbers serve the scratch, and segments that peers have yet to let go of.
_MAX_RESULT_SEGMENTS = _core.MAX_SEGMENTS - 256


class Arena:
    def __init__(
        self, backend: _core.Backend, device: torch.device, flags: _core.Segment, limit: int
    ) -> None:
        self.table = SegmentTable(flags)
        self._device = device
        self._limit = limit
        self._warned = False
        results = self._results = _make_allocator(backend, self.table, device)

        def new_segment(size: int) -> _core.Segment:
            index = device.index or 0
            return _or_error(
                device, results, size, lambda: backend.create_segment(index, max(size, 1))
            )

        self.scratch = ScratchMemory(self.table, new_segment)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """Peer-visible while there is room, and an ordinary tensor after that."""
        size = math.prod(shape) * dtype.itemsize
        return _or_error(self._device, self._results, size, lambda: self._empty(shape, dtype))

    def _empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        if self._results is not None and all(shape):
            table = self.table
            has_numbers = table.result_segments + len(table.retired) < _MAX_RESULT_SEGMENTS
            limit = self._limit if has_numbers else 0
            try:
                if (tensor := self._results.allocate(shape, dtype, limit)) is not None:
                    return tensor
            except ArenaFull:
                self._warn_full()
        return torch.empty(shape, dtype=dtype, device=self._device)

    def drop_released(self) -> None:
        """Frees the segments that were given back, if the work that used them has finished."""
        if self._results is not None:
            self._results.drop_released()

    def _warn_full(self) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(
                f"ep: the arena is full ({self.table.result_bytes:,} bytes), so some rows take a"
                " slower path with one more copy. Keep fewer results, or raise max_arena_bytes",
                RuntimeWarning,
                stacklevel=2,
            )


def _make_allocator(
    backend: _core.Backend, table: SegmentTable, device: torch.device
) -> ResultAllocator | None:
    if device.type == "cpu":
        return ResultAllocator(HostHeaps(backend), table)
    if gpu_heap.is_supported():
        return ResultAllocator(gpu_heap.GpuHeaps(backend, device), table)
    warnings.warn(
        "ep: peer-visible results need torch's native caching allocator. Without it, all rows take"
        " a slower path with one more copy",
        RuntimeWarning,
        stacklevel=2,
    )
    return None


def _or_error(
    device: torch.device, results: ResultAllocator | None, size: int, make: Callable[[], _Made]
) -> _Made:
    try:
        return make()
    except (MemoryError, torch.OutOfMemoryError):
        torch.cuda.empty_cache()  # torch may be holding the memory that is missing
    try:
        if results is not None:
            results.trim()
        return make()
    except (MemoryError, torch.OutOfMemoryError):
        raise Error(f"out of memory on {device}: {size:,} more bytes are needed") from None
