"""CPU tensors inside shared segments."""

import bisect
import math
from collections import deque
from collections.abc import Callable

import numpy as np
import torch

from ep import _core

_ALIGNMENT = 256
_SMALLEST_SEGMENT = 2 << 20
_Span = tuple[int, int]  # start, size


class _Block:
    """The memory of one tensor. It keeps its segment mapped, and goes back with the last view."""

    def __init__(self, segment: _core.Segment, start: int, size: int, freed: deque[_Span]) -> None:
        self._segment = segment
        self._span = (start, size)
        self._freed = freed
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (size,),
            "data": (start, False),
        }

    def __del__(self) -> None:
        # Only queued: this can run on any thread, or in the middle of an allocation.
        self._freed.append(self._span)


class HostHeap:
    """Best fit, with neighbouring free spans merged."""

    def __init__(self, segment: _core.Segment) -> None:
        self.segment = segment
        self._free = [(segment.pointer, segment.size)]
        self._freed: deque[_Span] = deque()

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor | None:
        elements = math.prod(shape)
        size = -(-elements * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
        self._collect()
        fitting = [(span[1], index) for index, span in enumerate(self._free) if span[1] >= size]
        if not fitting:
            return None
        _, index = min(fitting)
        start, available = self._free.pop(index)
        if available > size:
            self._free.insert(index, (start + size, available - size))
        memory = np.asarray(_Block(self.segment, start, size, self._freed))
        return torch.frombuffer(memory, dtype=dtype, count=elements).resize_(shape)

    def is_idle(self) -> bool:
        self._collect()
        return self._free == [(self.segment.pointer, self.segment.size)]

    def release(self) -> Callable[[], bool]:
        return lambda: True

    def _collect(self) -> None:
        while self._freed:
            span = self._freed.popleft()
            index = bisect.bisect(self._free, span)
            self._free.insert(index, span)
            for left in (index, index - 1):
                if 0 <= left < len(self._free) - 1:
                    (start, size), (next_start, next_size) = self._free[left : left + 2]
                    if start + size == next_start:
                        self._free[left : left + 2] = [(start, size + next_size)]


class HostHeaps:
    granularity = 1 << 16

    def __init__(self, backend: _core.Backend) -> None:
        self._backend = backend

    def size_class(self, size: int, stream: int) -> None:
        return None

    def segment_size(self, size: int, wanted: int) -> int:
        return max(wanted, _SMALLEST_SEGMENT)

    def create(self, size: int) -> HostHeap:
        return HostHeap(self._backend.create_segment(0, size))

    def can_release(self) -> bool:
        return True
