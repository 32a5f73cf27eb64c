"""This rank's peer-visible memory: numbered segments for results, and for scratch."""

import bisect
import math
import warnings
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch

from ep import _core
from ep.errors import Error
from ep.memory.results import make_allocator

_Made = TypeVar("_Made")
_FLAGS_SEGMENT = 0
# The rest of the numbers serve the scratch segment, which takes a new one as it grows.
_MAX_RESULT_SEGMENTS = _core.MAX_SEGMENTS - 256


class _Reserved(NamedTuple):
    segment: _core.Segment
    number: int
    copy_bytes: int
    copies: int


class SegmentTable:
    """Turns pointers into addresses for peers, and lists what they have yet to learn."""

    def __init__(self, flags: _core.Segment) -> None:
        self.unshared: dict[int, _core.Segment] = {_FLAGS_SEGMENT: flags}
        # Kept mapped until the peers have been told, when no kernel can be using them.
        self.retired: dict[int, _core.Segment] = {}
        self.result_bytes = 0
        self.result_segments = 0
        self._next_number = _FLAGS_SEGMENT + 1
        self._spans: list[tuple[int, int, int]] = []  # start, end, address

    def add(self, segment: _core.Segment) -> int:
        number = self._next_number
        self._next_number += 1
        self.unshared[number] = segment
        return number

    def add_for_results(self, segment: _core.Segment) -> None:
        address = self.add(segment) << _core.OFFSET_BITS
        bisect.insort(self._spans, (segment.pointer, segment.pointer + segment.size, address))
        self.result_bytes += segment.size
        self.result_segments += 1

    def locate(self, tensor: torch.Tensor) -> _core.Buffer:
        pointer = tensor.data_ptr()
        if index := bisect.bisect(self._spans, (pointer + 1,)):
            start, end, address = self._spans[index - 1]
            if pointer < end:
                return _core.Buffer(pointer, address + pointer - start)
        return _core.Buffer(pointer, None)

    def is_shared(self, buffer: _core.Buffer) -> bool:
        return buffer.visible and buffer.address >> _core.OFFSET_BITS not in self.unshared


class Arena:
    def __init__(
        self, backend: _core.Backend, device: torch.device, flags: _core.Segment, limit: int
    ) -> None:
        self.table = SegmentTable(flags)
        self._backend = backend
        self._device = device
        self._limit = limit
        self._warned = False
        self._scratch: _core.Segment | None = None
        self._scratch_number = 0
        self._reserved: _Reserved | None = None
        self._results = make_allocator(backend, self.table.add_for_results, device)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """Peer-visible while there is room, and an ordinary tensor after that."""
        size = math.prod(shape) * dtype.itemsize
        if size and (results := self._results) is not None:
            has_numbers = self.table.result_segments < _MAX_RESULT_SEGMENTS
            room = self._limit - self.table.result_bytes if has_numbers else 0
            tensor = self._or_error(size, lambda: results.allocate(shape, dtype, room))
            if tensor is not None:
                return tensor
            self._warn_full()
        return torch.empty(shape, dtype=dtype, device=self._device)

    def reserve_static_scratch(self, notes: int, staging: int, copies: int) -> None:
        """Peers write there unasked, so it must be every rank's first new segment."""
        segment = self._create_segment(copies * (notes + staging))
        self._reserved = _Reserved(segment, self.table.add(segment), notes + staging, copies)
        self.static_scratch = self.scratch(notes, staging)

    def scratch(self, notes: int, staging: int) -> _core.Scratch:
        """In the reserved memory if it fits, and otherwise in a segment that grows."""
        size = notes + staging
        if self._reserved is not None and size <= self._reserved.copy_bytes:
            segment, number, each, copies = self._reserved
            copy_bytes = each if copies > 1 else 0
        else:
            segment, number, copy_bytes = self._grow_scratch(size), self._scratch_number, 0
        pointer, address = segment.pointer, number << _core.OFFSET_BITS
        buffers = _core.Buffer(pointer, address), _core.Buffer(pointer + notes, address + notes)
        return _core.Scratch(*buffers, copy_bytes)

    def _grow_scratch(self, size: int) -> _core.Segment:
        if self._scratch is not None and size <= self._scratch.size:
            return self._scratch
        segment = self._create_segment(size * 5 // 4)
        if self._scratch is not None:
            self.table.unshared.pop(self._scratch_number, None)
            self.table.retired[self._scratch_number] = self._scratch
        self._scratch, self._scratch_number = segment, self.table.add(segment)
        return segment

    def _create_segment(self, size: int) -> _core.Segment:
        return self._or_error(
            size, lambda: self._backend.create_segment(self._device.index or 0, max(size, 1))
        )

    def _or_error(self, size: int, make: Callable[[], _Made]) -> _Made:
        try:
            return make()
        except (MemoryError, torch.OutOfMemoryError):
            torch.cuda.empty_cache()  # torch may be holding the memory that is missing
        try:
            return make()
        except (MemoryError, torch.OutOfMemoryError):
            raise Error(
                f"out of memory on {self._device}: {size:,} more bytes are needed"
            ) from None

    def _warn_full(self) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(
                f"ep: the arena is full ({self.table.result_bytes:,} bytes), so some rows take a"
                " slower path with one more copy. Keep fewer results, or raise max_arena_bytes",
                RuntimeWarning,
                stacklevel=2,
            )
