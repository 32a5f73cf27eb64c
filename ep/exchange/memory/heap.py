"""What the arena needs of a platform."""

from collections.abc import Callable, Hashable
from typing import Protocol

import torch

from ep import _core


class Heap(Protocol):
    """Hands out the memory of one segment."""

    segment: _core.Segment

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor | None:
        """None if no free block is large enough."""

    def is_idle(self) -> bool:
        """Whether all its blocks are free."""

    def release(self) -> Callable[[], bool]:
        """Ends an idle heap. The result tells whether the work that used it has finished."""


class Heaps(Protocol):
    granularity: int  # of a segment's size

    def size_class(self, size: int, stream: int) -> Hashable:
        """A heap serves only the class of the block that it was made for."""

    def segment_size(self, size: int, wanted: int) -> int:
        """For a block of `size`: as near to `wanted` as the platform allows."""

    def create(self, size: int) -> Heap | None:
        """None if torch sends this thread's allocations elsewhere."""

    def can_release(self) -> bool: ...
