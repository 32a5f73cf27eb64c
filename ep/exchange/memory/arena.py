"""Places peer-visible tensors in segments, and decides when to take and give back a segment."""

import bisect
import collections
import math
import warnings
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import TypeVar

import torch

from ep import _core
from ep._base.errors import Error
from ep.exchange.memory import gpu_heap
from ep.exchange.memory.heap import Heap, Heaps
from ep.exchange.memory.host_heap import HostHeaps
from ep.exchange.memory.segments import SegmentTable

_Made = TypeVar("_Made")
# The rest of the numbers serve the scratch, and segments that peers have yet to let go of.
_MAX_SEGMENTS = _core.MAX_SEGMENTS - 256
# Segments hold at most this many times the most bytes that were alive. A result's storage can be
# a tenth larger than the result, which makes it 1.5 in all.
_MOST_OVERHEAD = 1.35
_ALWAYS_ALLOWED = 32 << 20
# Blocks that torch withholds count as alive up to this many in all. Beyond it the overhead covers
# those of `record_stream`, and the arena must not grow for those that torch has borrowed.
_FEW_BLOCKS = 4
_REVIEW_PERIOD = 1024  # allocations


@dataclass(eq=False)
class _Member:
    heap: Heap
    number: int
    size: int
    used: int = 0


@dataclass
class _SizeClass:
    """Segments that can stand in for each other, the smallest first."""

    members: list[_Member] = field(default_factory=list)
    alive: int = 0
    peak: int = 0
    recent_peak: int = 0  # since the last review
    is_fragmented: bool = False  # a result has been left out for want of a gap

    @property
    def held(self) -> int:
        return sum(member.size for member in self.members)

    @property
    def unused(self) -> int:
        return sum(member.size for member in self.members if member.used == 0)

    def note_demand(self, size: int) -> None:
        self.recent_peak = max(self.recent_peak, self.alive + size)
        self.peak = max(self.peak, self.recent_peak)


class _Block(weakref.ref[torch.UntypedStorage]):
    __slots__ = ("member", "pointer", "size", "size_class")
    member: _Member
    pointer: int
    size: int
    size_class: _SizeClass


def _allowed(peak: int) -> int:
    return max(int(peak * _MOST_OVERHEAD), _ALWAYS_ALLOWED)


class Arena:
    """`limit` is the most bytes that all segments together may have."""

    def __init__(
        self, backend: _core.Backend, device: torch.device, table: SegmentTable, limit: int
    ) -> None:
        self._heaps: Heaps = (
            HostHeaps(backend) if device.type == "cpu" else gpu_heap.GpuHeaps(backend, device)
        )
        self._device, self._table, self._limit = device, table, limit
        self._has_warned = False
        self._is_supported = device.type == "cpu" or gpu_heap.is_supported()
        if not self._is_supported:
            self._warn("peer-visible results need torch's native caching allocator", "Use it")
        self._classes: dict[Hashable, _SizeClass] = collections.defaultdict(_SizeClass)
        self._blocks: dict[int, _Block] = {}
        # Only queued: a tensor can die on any thread, or in the middle of an allocation.
        self._freed: collections.deque[_Block] = collections.deque()
        self._released: list[tuple[Callable[[], bool], Heap]] = []
        self._splits_segments = True  # torch's max_split_size_mb can forbid it
        self._allocations = 0
        self._misfits = 0

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype, stream: int) -> torch.Tensor:
        """Peer-visible while there is room, and an ordinary tensor after that."""
        size = math.prod(shape) * dtype.itemsize

        def make() -> torch.Tensor:
            tensor = (
                self._allocate(shape, dtype, size, stream) if size and self._is_supported else None
            )
            return (
                torch.empty(shape, dtype=dtype, device=self._device) if tensor is None else tensor
            )

        return self.with_memory(size, make)

    def with_memory(self, size: int, make: Callable[[], _Made]) -> _Made:
        """Frees what it can if `make` lacks its `size` bytes."""
        try:
            return make()
        except (MemoryError, torch.OutOfMemoryError):
            torch.cuda.empty_cache()  # torch may be holding the memory that is missing
        try:
            self.trim()
            return make()
        except (MemoryError, torch.OutOfMemoryError):
            raise Error(
                f"out of memory on {self._device}: {size:,} more bytes are needed"
            ) from None

    def _allocate(
        self, shape: tuple[int, ...], dtype: torch.dtype, size: int, stream: int
    ) -> torch.Tensor | None:
        """None if it fits in no gap between live results, and no new segment is allowed."""
        self._collect()
        self._allocations += 1
        if self._allocations % _REVIEW_PERIOD == 0:
            self._review()
        size_class = self._classes[self._heaps.size_class(size, stream)]
        if size_class.alive + size > size_class.recent_peak:
            self._forget_moved()
            size_class.note_demand(size)
        if size_class.is_fragmented and 2 * size_class.unused >= size_class.held:
            # Between two steps, segments that no longer suit the sizes can all be replaced.
            size_class.is_fragmented = False
            self._shrink(size_class, 0)
        tensor = self._place(size_class, shape, dtype, size)
        if tensor is None and self._forget_moved():
            tensor = self._place(size_class, shape, dtype, size)
        if tensor is None and self._grow(size_class, size):
            tensor = self._place(size_class, shape, dtype, size)
            self._splits_segments &= tensor is not None
        self._misfits += tensor is None
        return tensor

    def trim(self) -> None:
        """Gives back every segment that holds nothing."""
        self._collect()
        self._forget_moved()
        for size_class in self._classes.values():
            self._shrink(size_class, 0)

    def drop_released(self) -> None:
        """Frees the segments that were given back, if the work that used them has finished."""
        self._released = [entry for entry in self._released if not entry[0]()]

    def _place(
        self, size_class: _SizeClass, shape: tuple[int, ...], dtype: torch.dtype, size: int
    ) -> torch.Tensor | None:
        for member in size_class.members:
            if member.size - member.used < size:
                continue
            if (tensor := member.heap.allocate(shape, dtype)) is not None:
                block = _Block(tensor.untyped_storage(), self._freed.append)
                block.member, block.size_class = member, size_class
                block.pointer, block.size = tensor.data_ptr(), size
                self._blocks[id(block)] = block
                member.used += size
                size_class.alive += size
                return tensor
        return None

    def _collect(self) -> None:
        while self._freed:
            if (block := self._blocks.pop(id(self._freed.popleft()), None)) is not None:
                block.member.used -= block.size
                block.size_class.alive -= block.size
        if self._released:
            self.drop_released()

    def _forget_moved(self) -> bool:
        """A storage can outlive its block: offloading frees it by `resize_(0)`."""
        for block in self._blocks.values():
            if (storage := block()) is not None and storage.data_ptr() != block.pointer:
                self._freed.append(block)
        found = bool(self._freed)
        self._collect()
        return found

    def _grow(self, size_class: _SizeClass, size: int) -> bool:
        heaps, unit, table = self._heaps, self._heaps.granularity, self._table
        limit = self._limit if len(table.spans) + len(table.retired) < _MAX_SEGMENTS else 0
        least = wanted = heaps.segment_size(size, -(-size // unit) * unit)
        if self._splits_segments:
            withheld = self._withheld(size_class, size)
            size_class.note_demand(min(size + withheld, _FEW_BLOCKS * size - size_class.alive))
            # Steps of about a third keep the segments few, and whole blocks leave no useless rest.
            blocks = max(round(size_class.recent_peak / 3 / size), 1)
            wanted = heaps.segment_size(size, blocks * size * 9 // 8)
        most = limit - self._table.result_bytes + size_class.held
        allowed = min(_allowed(size_class.peak), most)
        if not self._shrink(size_class, allowed - wanted):
            allowed = most
        if size_class.held + least > most:
            advice = "Keep fewer results, or raise max_arena_bytes"
            self._warn(f"the arena is full ({table.result_bytes:,} bytes)", advice)
            self._misfits -= 1  # no gap is to blame
            return False
        if size_class.held + least > allowed:
            size_class.is_fragmented = True
            return False
        wanted = max(min(wanted, allowed - size_class.held) // unit * unit, least)
        if (heap := self._create(wanted, least)) is None:
            return False
        member = _Member(heap, self._table.add_for_results(heap.segment), heap.segment.size)
        bisect.insort(size_class.members, member, key=lambda each: each.size)
        return True

    def _create(self, wanted: int, least: int) -> Heap | None:
        for _ in range(2):
            try:
                return self._heaps.create(wanted)
            except (MemoryError, torch.OutOfMemoryError):
                torch.cuda.empty_cache()  # torch may be holding the memory that is missing
        return self._heaps.create(least)

    def _withheld(self, size_class: _SizeClass, size: int) -> int:
        """After a miss: the gaps that would fit, which torch must be withholding."""
        edges = {
            member: [member.heap.segment.pointer, member.heap.segment.pointer + member.size]
            for member in size_class.members
        }
        for block in self._blocks.values():
            if block.size_class is size_class:
                edges[block.member] += block.pointer, block.pointer + block.size
        gaps = (
            end - start
            for each in map(sorted, edges.values())
            for start, end in zip(each[::2], each[1::2], strict=True)
        )
        return sum(gap // size * size for gap in gaps)

    def _shrink(self, size_class: _SizeClass, target: int) -> bool:
        """Gives back idle segments until `target` bytes are left. False if none can go for now."""
        unused = [member for member in size_class.members if member.used == 0]
        if unused and size_class.held > target and not self._heaps.can_release():
            return False
        for member in unused:
            if size_class.held > target and member.heap.is_idle():
                size_class.members.remove(member)
                self._table.retire_results(member.number, member.heap.segment)
                self._released.append((member.heap.release(), member.heap))
        self.drop_released()
        return True

    def _review(self) -> None:
        """Lets go of what only an earlier phase of the program needed."""
        for size_class in self._classes.values():
            self._shrink(size_class, _allowed(size_class.recent_peak))
            size_class.recent_peak = size_class.alive
        if self._misfits > _REVIEW_PERIOD // 16:
            warnings.warn(
                "ep: results that stay alive leave gaps in the arena that new ones do not fit in,"
                " so some rows take a slower path with one more copy. Clone those that you keep",
                RuntimeWarning,
                stacklevel=2,
            )
        self._misfits = 0

    def _warn(self, cause: str, advice: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"ep: {cause}, so some rows take a slower path with one more copy. {advice}",
                RuntimeWarning,
                stacklevel=2,
            )
