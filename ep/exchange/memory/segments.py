"""The numbers by which peers know this rank's segments."""

import heapq

from ep import _core

FLAGS = 0
# The scratch of static calls takes these in turn, so that it has the same number on all ranks.
RESERVED = range(1, 64)


class SegmentTable:
    """The native calls read `spans`, `unshared` and `retired`, so those change only in place."""

    def __init__(self, flags: _core.Segment) -> None:
        self.spans: list[tuple[int, int, int]] = []  # of results: start, end, address
        self.unshared: dict[int, _core.Segment] = {FLAGS: flags}
        # Kept mapped until the peers have been told, when no kernel can be using them.
        self.retired: dict[int, _core.Segment] = {}
        self._free_numbers = list(range(RESERVED.stop, _core.MAX_SEGMENTS))

    @property
    def result_bytes(self) -> int:
        return sum(end - start for start, end, _ in self.spans)

    def add(self, segment: _core.Segment) -> int:
        number = heapq.heappop(self._free_numbers)
        self.unshared[number] = segment
        return number

    def address_of(self, pointer: int) -> int | None:
        """By which peers name it, if it lies in the arena."""
        found = (
            address + pointer - start
            for start, end, address in self.spans
            if start <= pointer < end
        )
        return next(found, None)

    def retire(self, number: int, segment: _core.Segment) -> None:
        self.unshared.pop(number, None)
        self.retired[number] = segment

    def forget_retired(self) -> None:
        """Once all peers have let go of them."""
        while self.retired:
            if (number := self.retired.popitem()[0]) not in RESERVED:
                heapq.heappush(self._free_numbers, number)

    def add_for_results(self, segment: _core.Segment) -> int:
        number = self.add(segment)
        self.spans.append(_span(number, segment))
        return number

    def retire_results(self, number: int, segment: _core.Segment) -> None:
        self.spans.remove(_span(number, segment))
        if self.unshared.pop(number, None) is None:
            self.retired[number] = segment
        else:  # no peer knows it, and static calls would never tell them
            heapq.heappush(self._free_numbers, number)


def _span(number: int, segment: _core.Segment) -> tuple[int, int, int]:
    return segment.pointer, segment.pointer + segment.size, number << _core.OFFSET_BITS
