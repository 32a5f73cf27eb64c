"""This rank's peer-visible memory: numbered segments for results, and for scratch."""

import functools
import math
import warnings
from collections.abc import Callable
from typing import TypeVar

import torch

from ep import _core
from ep.errors import Error
from ep.memory.results import make_allocator
from ep.memory.scratch import ScratchMemory
from ep.memory.segments import SegmentTable

_Made = TypeVar("_Made")
# The rest of the numbers serve the scratch segment, which takes a new one as it grows.
_MAX_RESULT_SEGMENTS = _core.MAX_SEGMENTS - 256


class Arena:
    def __init__(
        self, backend: _core.Backend, device: torch.device, flags: _core.Segment, limit: int
    ) -> None:
        self.table = SegmentTable(flags)
        self._device = device
        self._limit = limit
        self._warned = False
        self._results = make_allocator(backend, self.table.add_for_results, device)
        self.scratch = ScratchMemory(self.table, functools.partial(_new_segment, backend, device))

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """Peer-visible while there is room, and an ordinary tensor after that."""
        size = math.prod(shape) * dtype.itemsize
        if size and (results := self._results) is not None:
            has_numbers = self.table.result_segments < _MAX_RESULT_SEGMENTS
            room = self._limit - self.table.result_bytes if has_numbers else 0
            tensor = _or_error(self._device, size, lambda: results.allocate(shape, dtype, room))
            if tensor is not None:
                return tensor
            self._warn_full()
        return torch.empty(shape, dtype=dtype, device=self._device)

    def _warn_full(self) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(
                f"ep: the arena is full ({self.table.result_bytes:,} bytes), so some rows take a"
                " slower path with one more copy. Keep fewer results, or raise max_arena_bytes",
                RuntimeWarning,
                stacklevel=2,
            )


def _new_segment(backend: _core.Backend, device: torch.device, size: int) -> _core.Segment:
    return _or_error(device, size, lambda: backend.create_segment(device.index or 0, max(size, 1)))


def _or_error(device: torch.device, size: int, make: Callable[[], _Made]) -> _Made:
    try:
        return make()
    except (MemoryError, torch.OutOfMemoryError):
        torch.cuda.empty_cache()  # torch may be holding the memory that is missing
    try:
        return make()
    except (MemoryError, torch.OutOfMemoryError):
        raise Error(f"out of memory on {device}: {size:,} more bytes are needed") from None
