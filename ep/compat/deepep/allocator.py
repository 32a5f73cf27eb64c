"""DeepEP 2.5's plans of memory. Here any tensor will do, so the alignments only serve clients."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ep._base.errors import InputError
from ep.compat.deepep.handles import round_up


def get_num_allocation_alignment() -> int:
    return 2 << 20


def get_num_rdma_alignment() -> int:
    return 64


def get_num_tma_alignment() -> int:
    return 32


class BufferAllocator:
    """Its tensors are on `meta` until a buffer is made with it."""

    def __init__(self) -> None:
        self.alignment = get_num_allocation_alignment()
        self.allocations: list[tuple[Tensor, int]] = []  # with their offsets
        self.num_bytes = 0
        self.materialized = False

    def allocate(self, shape: int | Sequence[int], dtype: torch.dtype) -> Tensor:
        self._require_unused()
        planned = torch.empty(shape, dtype=dtype, device="meta")
        self.allocations.append((planned, self.num_bytes))
        self.num_bytes += round_up(planned.nbytes, self.alignment)
        return planned

    def materialize(self, storage: Tensor) -> None:
        self._require_unused()
        self.materialized = True
        for planned, start in self.allocations:
            placed = storage[start : start + planned.nbytes].view(planned.dtype).view_as(planned)
            torch.utils.swap_tensors(planned, placed)

    def _require_unused(self) -> None:
        if self.materialized:
            raise InputError("the BufferAllocator has been given to a buffer; make a new one")
