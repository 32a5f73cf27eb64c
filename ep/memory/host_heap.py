"""CPU tensors inside shared segments."""

import bisect
import math
from collections import deque

import numpy as np
import torch

from ep import _core

_ALIGNMENT = 256


class _Block:
    """The memory of one tensor. It keeps its segment mapped, and goes back with the last view."""

    def __init__(
        self, segment: _core.Segment, start: int, size: int, freed: "deque[_Span]"
    ) -> None:
        self._span = (start, size, segment)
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


_Span = tuple[int, int, _core.Segment]  # start, size, owner


class HostHeap:
    """First fit, with neighbouring free spans merged."""

    def __init__(self, backend: _core.Backend) -> None:
        self._backend = backend
        self._free: list[_Span] = []
        self._freed: deque[_Span] = deque()

    def has_room(self, size: int) -> bool:
        return self._find(size) is not None

    def grow(self, size: int) -> _core.Segment:
        segment = self._backend.create_segment(0, size)
        self._freed.append((segment.pointer, segment.size, segment))
        return segment

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """The caller has made sure that there is room."""
        elements = math.prod(shape)
        size = -(-elements * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
        index = self._find(size)
        assert index is not None
        start, available, segment = self._free.pop(index)
        if available > size:
            self._free.insert(index, (start + size, available - size, segment))
        memory = np.asarray(_Block(segment, start, size, self._freed))
        return torch.frombuffer(memory, dtype=dtype, count=elements).resize_(shape)

    def _find(self, size: int) -> int | None:
        while self._freed:
            self._release(self._freed.popleft())
        return next((index for index, span in enumerate(self._free) if span[1] >= size), None)

    def _release(self, span: _Span) -> None:
        index = bisect.bisect(self._free, span[0], key=lambda free: free[0])
        self._free.insert(index, span)
        for left in (index, index - 1):
            if 0 <= left < len(self._free) - 1:
                (start, size, owner), (next_start, next_size, next_owner) = self._free[
                    left : left + 2
                ]
                if owner is next_owner and start + size == next_start:
                    self._free[left : left + 2] = [(start, size + next_size, owner)]
