"""Where calls keep their notes and staged rows: memory reserved for static calls, or a segment that
grows. Together they keep to a budget.
"""

from collections.abc import Callable
from typing import NamedTuple

from ep import _core
from ep.exchange.memory.segments import SegmentTable


class Reservation(NamedTuple):
    """What static calls need, in bytes."""

    notes: int
    staging: int
    copies: int
    is_rationed: bool = False  # too small for some routings

    @property
    def copy_bytes(self) -> int:
        return self.notes + self.staging

    @property
    def size(self) -> int:
        return self.copies * self.copy_bytes

    def growth(self, size: int, budget: int, divisible: bool) -> int:
        """The bytes beside it for a call that wants `size`, which a `divisible` one may not get."""
        spare = budget - self.size
        if size <= self.copy_bytes:
            return 0
        if size <= spare or not divisible:
            return size
        return spare if spare > self.size else 0


class _Numbered(NamedTuple):
    segment: _core.Segment
    number: int

    def scratch(self, notes: int, size: int, copies: int, is_rationed: bool) -> _core.Scratch:
        pointer, address = self.segment.pointer, self.number << _core.OFFSET_BITS
        buffers = _core.Buffer(pointer, address), _core.Buffer(pointer + notes, address + notes)
        return _core.Scratch(*buffers, size if copies > 1 else 0, size, is_rationed)


class ScratchMemory:
    def __init__(self, table: SegmentTable, create: Callable[[int], _core.Segment]) -> None:
        self._table = table
        self._create = create
        self._reservation = Reservation(0, 0, 1)
        self.reserved: _Numbered | None = None
        self.grown: _Numbered | None = None

    def reserve(self, wanted: Reservation) -> None:
        """Peers write there unasked, so it must be every rank's first new segment."""
        segment = self._create(wanted.size)
        self._reservation, self.reserved = wanted, _Numbered(segment, self._table.add(segment))
        self.static = self.reserved.scratch(
            wanted.notes, wanted.copy_bytes, wanted.copies, wanted.is_rationed
        )

    @property
    def size(self) -> int:
        return sum(part.segment.size for part in (self.reserved, self.grown) if part)

    def for_call(self, notes: int, staging: int, budget: int, divisible: bool) -> _core.Scratch:
        size, reservation = notes + staging, self._reservation
        growth = reservation.growth(size, budget, divisible)
        if self.reserved is not None and growth == 0:
            each = reservation.copy_bytes
            return self.reserved.scratch(notes, each, reservation.copies, size > each)
        grown = self._grow(growth, budget - reservation.size)
        return grown.scratch(notes, growth, 1, size > growth)

    def for_windows(self, budget: int) -> _core.Scratch:
        """All that the budget allows."""
        return self.for_call(0, budget + self._reservation.size + 1, budget, divisible=True)

    def _grow(self, size: int, spare: int) -> _Numbered:
        if self.grown is not None and size <= self.grown.segment.size:
            return self.grown
        roomy = size * 5 // 4
        segment = self._create(min(roomy, spare) if size <= spare else roomy)
        if self.grown is not None:
            self.grown.segment.mark_idle()  # by the time that the table lets go of it
            self._table.retire(self.grown.number, self.grown.segment)
        self.grown = _Numbered(segment, self._table.add(segment))
        return self.grown
