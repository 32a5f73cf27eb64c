"""The numbers by which peers know this rank's segments."""

import bisect

import torch

from ep import _core

_FLAGS_SEGMENT = 0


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

    def retire(self, number: int, segment: _core.Segment) -> None:
        self.unshared.pop(number, None)
        self.retired[number] = segment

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
