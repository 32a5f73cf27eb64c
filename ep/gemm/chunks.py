"""Overlaps a transfer with a GEMM whose engine cannot move rows itself.

The rows go in chunks. While the current stream multiplies one, a second stream fetches the next or
sends the last one back.
"""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ep._base import streams
from ep._core import Direction, Transfer
from ep.gemm.problems import Gemm, GroupedGemm, Groups, Weighting

CHUNKS = 4
LEAST_BYTES = 16 << 20  # of a transfer; a smaller one takes less time than the extra launches


def run(problem: Gemm, multiply: Callable[[Gemm], None], takes_any_offsets: bool) -> None:
    transfer = problem.transfer
    assert transfer is not None
    problem = dataclasses.replace(problem, transfer=None)
    sends = transfer.direction is Direction.COMBINE
    own = problem.out if sends else problem.matrices[0]
    is_own = isinstance(problem, GroupedGemm) and transfer.rows.data_ptr() == own.data_ptr()
    fetches, returns = is_own and not sends, is_own and sends
    counts = problem.groups.host_counts
    can_split = takes_any_offsets if counts is None else sum(counts) >= CHUNKS
    if transfer.rows.nbytes < LEAST_BYTES or (is_own and not can_split):
        if not returns:
            transfer.run()
        multiply(problem)
        if returns:
            transfer.run()
        return

    second = _SecondStream(transfer)
    problem.sms = second.spare_sms(problem.sms)
    with contextlib.closing(second):
        if not is_own:
            second.start(0, 1)
            multiply(problem)
            return
        assert isinstance(problem, GroupedGemm)
        if fetches:
            transfer.run(0, CHUNKS)
        for number, part in enumerate(_parts(problem)):
            if fetches:
                second.close()
                if number + 1 < CHUNKS:
                    second.start(number + 1, CHUNKS)
            multiply(part)
            if returns and number + 1 < CHUNKS:
                second.start(number, CHUNKS)
    if returns:
        transfer.run(CHUNKS - 1, CHUNKS)


@functools.cache
def _stream_of(device: torch.device) -> torch.cuda.Stream:
    """With priority, so that a transfer's few blocks start ahead of a GEMM's many."""
    return torch.cuda.Stream(device, priority=-1)


class _SecondStream:
    """On the CPU a chunk moves at once."""

    def __init__(self, transfer: Transfer) -> None:
        self._transfer, self._device = transfer, transfer.rows.device
        self._stream = _stream_of(self._device) if transfer.rows.is_cuda else None
        self._is_busy = False

    def spare_sms(self, limit: int | None) -> int | None:
        if self._stream is None:
            return limit
        total: int = limit or torch.cuda.get_device_properties(self._device).multi_processor_count
        return max(total - self._transfer.sms, 1)

    def start(self, chunk: int, chunks: int) -> None:
        """After all that the current stream has been given."""
        if self._stream is None:
            self._transfer.run(chunk, chunks)
            return
        self._stream.wait_stream(streams.current(self._device.index))
        self._is_busy = True
        with streams.Using(self._stream):
            self._transfer.run(chunk, chunks, beside=True)

    def close(self) -> None:
        """Makes the current stream wait for what has been started."""
        if self._stream is not None and self._is_busy:
            streams.current(self._device.index).wait_stream(self._stream)
            self._is_busy = False


def _parts(problem: GroupedGemm) -> Iterator[GroupedGemm]:
    """With the rows that the kernel in csrc/kernels/row_mover.h gives to each chunk."""
    offsets, counts = problem.groups
    if counts is None:
        bounds = (offsets[-1] * torch.arange(CHUNKS + 1, device=offsets.device) // CHUNKS).int()
        for own in offsets.clamp(bounds[:-1, None], bounds[1:, None]):
            yield dataclasses.replace(problem, groups=Groups(own, None))
        return
    ends = list(itertools.accumulate(counts, initial=0))
    for first, end in itertools.pairwise(ends[-1] * n // CHUNKS for n in range(CHUNKS + 1)):
        within = [min(max(each, first), end) for each in ends]
        own_counts = [after - before for before, after in itertools.pairwise(within)]
        groups = Groups(offsets.clamp(first, end) - first, own_counts)
        yield sliced(problem, slice(first, end), groups)


def sliced(problem: GroupedGemm, rows: slice, groups: Groups) -> GroupedGemm:
    def part(tensor: Tensor | None) -> Tensor | None:
        return None if tensor is None else tensor[rows]

    weighting = problem.weighting
    if weighting is not None:
        dots = None if weighting.dots is None else weighting.dots[:, rows]
        weighting = Weighting(part(weighting.weights), part(weighting.activated), dots)
    return dataclasses.replace(
        problem,
        x=problem.x[rows],
        groups=groups,
        out=problem.out[rows],
        preactivation=part(problem.preactivation),
        weighting=weighting,
        cast=problem.cast and problem.cast[rows],
    )
