"""The numbers by which peers know this rank's segments."""

import bisect
import heapq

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
        self._free_numbers = list(range(_FLAGS_SEGMENT + 1, _core.MAX_SEGMENTS))
        self._spans: list[tuple[int, int, int]] = []  # start, end, address

    def add(self, segment: _core.Segment) -> int:
        number = heapq.heappop(self._free_numbers)
        self.unshared[number] = segment
        return number

    def retire(self, number: int, segment: _core.Segment) -> None:
        self.unshared.pop(number, None)
        self.retired[number] = segment

    def forget_retired(self) -> None:
        """Once all peers have let go of them."""
        while self.retired:
            heapq.heappush(self._free_numbers, self.retired.popitem()[0])

    def add_for_results(self, segment: _core.Segment) -> int:
        number = self.add(segment)
        bisect.insort(self._spans, _span(number, segment))
        self.result_bytes += segment.size
        self.result_segments += 1
        return number

    def retire_results(self, number: int, segment: _core.Segment) -> None:
        self._spans.remove(_span(number, segment))
        self.result_bytes -= segment.size
        self.result_segments -= 1
        if self.unshared.pop(number, None) is None:
            self.retired[number] = segment
        else:  # no peer knows it, and static calls would never tell them
            heapq.heappush(self._free_numbers, number)

    def locate(self, tensor: torch.Tensor) -> _core.Buffer:
        pointer = tensor.data_ptr()
        if index := bisect.bisect(self._spans, (pointer + 1,)):
            start, end, address = self._spans[index - 1]
            if pointer < end:
                return _core.Buffer(pointer, address + pointer - start)
        return _core.Buffer(pointer, None)

    def is_shared(self, buffer: _core.Buffer) -> bool:
        return buffer.visible and buffer.address >> _core.OFFSET_BITS not in self.unshared


def _span(number: int, segment: _core.Segment) -> tuple[int, int, int]:
    return segment.pointer, segment.pointer + segment.size, number << _core.OFFSET_BITS
