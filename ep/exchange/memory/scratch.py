"""A rank's scratch: the segments that are reserved for static calls, and the one that grows."""

from collections.abc import Callable
from typing import NamedTuple

from ep import _core
from ep._base.errors import InputError
from ep.exchange import budget
from ep.exchange.budget import Reservation
from ep.exchange.memory.segments import RESERVED, SegmentTable
from ep.exchange.settings import Settings


class _Size(NamedTuple):
    held: Reservation
    form: object  # of the layers that may share it


class Scratch:
    """`allocate(size)` makes a segment. Peers map it when the table is next shared."""

    def __init__(self, table: SegmentTable, allocate: Callable[[int], _core.Segment]) -> None:
        self._table, self._allocate = table, allocate
        self._sizes: list[_Size] = []
        self.reserved: list[_core.Segment] = []  # none while the exchange sleeps
        self.grown: tuple[int, _core.Segment] | None = None

    @property
    def size(self) -> int:
        grown = 0 if self.grown is None else self.grown[1].size
        return grown + sum(segment.size for segment in self.reserved)

    def reserve(self, settings: Settings) -> tuple[int, int, Reservation]:
        """For a layer's static calls. Gives its pointer, its address and its division."""
        wanted = budget.reservation(settings)
        # With masks a peer's places must never move.
        shape = settings.row_bytes, settings.top_k, settings.exact, settings.max_tokens
        size = _Size(wanted, shape if settings.masks else None)
        for index, (held, form) in enumerate(self._sizes):  # noqa: B007
            if wanted.copy_bytes <= held.copy_bytes and form == size.form:
                break
        else:
            index, held = len(self._sizes), wanted
            if index == len(RESERVED):
                raise InputError(f"an exchange's static calls can grow at most {index} times")
            self.reserved.append(self._allocate(wanted.size))
            self._sizes.append(size)
            self._table.unshared[RESERVED[index]] = self.reserved[index]
        # The second copy must begin at the same place for all layers.
        divided = wanted._replace(staging=held.copy_bytes - wanted.metadata)
        return self.reserved[index].pointer, RESERVED[index] << _core.OFFSET_BITS, divided

    def grow(self, size: int) -> tuple[int, int, int]:
        """For other calls. Gives its pointer, its address and its size."""
        segment = self._allocate(size)
        self.retire_grown()
        self.grown = self._table.add(segment), segment
        return segment.pointer, self.grown[0] << _core.OFFSET_BITS, segment.size

    def retire_grown(self) -> None:
        if self.grown is not None:
            self.grown[1].mark_idle()  # by the time that the table lets go of it
            self._table.retire(*self.grown)
            self.grown = None

    def retire_reserved(self) -> None:
        for number, segment in zip(RESERVED, self.reserved, strict=False):
            self._table.retire(number, segment)
        self.reserved = []

    def allocate_reserved(self) -> list[_core.Segment]:
        return [self._allocate(each.held.size) for each in self._sizes]

    def offer_reserved(self, segments: list[_core.Segment]) -> None:
        """Kernels look them up by number, so graphs follow."""
        self.reserved = segments
        self._table.unshared.update(zip(RESERVED, segments, strict=False))
