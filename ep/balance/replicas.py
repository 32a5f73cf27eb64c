"""Runs a pass's GEMMs on this rank's experts and on its replicas of other ranks' experts.

The dispatch has chosen the replicas on the device, and their rows follow those of the rank's own
experts. So each GEMM becomes two, and the weights travel during the first.
"""

import dataclasses
import functools
import math
import zlib
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from ep import _core
from ep._core import Direction, ReplicaStep
from ep.exchange.layer import Layer
from ep.exchange.memory.replicas import ALIGNMENT
from ep.exchange.pending import Pending
from ep.gemm import chunks, plans
from ep.gemm.engine import Unsupported
from ep.gemm.planning.registry import DEGENERATE
from ep.gemm.problems import Gemm, GroupedGemm, Groups, WeightGradient, Weights
from ep.gemm.quantized import FP8_BLOCK, Fp8Columns

_MOST_TENSORS = 8
_ALL_BLOCKS = 1 << 20
# A contiguous tensor of this rank's experts, the bytes of one, and where the replicas' lie.
_Part = tuple[Tensor, int, int]


def reserve(layer: Layer, up_outputs: int, intermediate: int) -> None:
    """Makes room for experts of that shape, in any format. Collective."""
    if layer.slots:
        hidden, blocks = layer.settings.hidden, lambda size: -(-size // FP8_BLOCK)
        weights = (up_outputs + intermediate) * hidden + up_outputs + hidden
        # In FP8 the first projection may travel both ways round, and 4 bits need 16 for a gradient.
        scales = 4 * (2 * blocks(up_outputs) + blocks(intermediate)) * blocks(hidden)
        size = layer.slots * (weights * layer.settings.dtype.itemsize + scales)
        layer.communicator.reserve_replicas(size + -size % ALIGNMENT + _MOST_TENSORS * ALIGNMENT)


def signature_of(tensors: Iterable[Tensor | None], are_lasting: bool) -> int:
    """Replicas are views of bytes, so all ranks' experts must lie alike."""
    forms = (t if t is None else (t.shape[1:], t.dtype, _is_transposed(t)) for t in tensors)
    return _digest((*forms, are_lasting))


@functools.lru_cache
def _digest(value: object) -> int:
    return zlib.crc32(repr(value).encode()) % 0xFFFF + 1


def _is_transposed(tensor: Tensor) -> bool:
    return tensor.stride(-1) != 1 and tensor.shape[-1] > 1


class Replicas:
    """For one pass along a route."""

    def __init__(self, layer: Layer, plan: Tensor) -> None:
        self._layer, self._plan = layer, plan
        self._experts = layer.checks.local_experts - layer.slots
        self._memory = layer.communicator.replica_memories[-1]
        self._weights: list[_Part] = []
        self._gradients: list[_Part] = []
        self._sending: Pending[None] | None = None

    def send(self, *operands: Weights | None) -> list[Any]:
        copies = list(map(self._copy_of, operands))
        communicator = self._layer.communicator
        sent = ReplicaStep.SEND_WEIGHTS, self._weights, communicator.transfer_sms
        self._sending = communicator.side_stream.start(self._serve, sent)
        return copies

    def run(
        self, gemm: GroupedGemm, weights: Weights, bias: Tensor | None, engine: str | None
    ) -> None:
        own = self._of_experts(gemm)
        if self._in_chunks(own, gemm, engine, lambda part: self.run(part, weights, bias, engine)):
            return
        # A transfer that sends the result takes the replicas' rows as done.
        sends = gemm.transfer is not None and gemm.transfer.direction is Direction.COMBINE
        if not sends:
            plans.run(own, engine)
        rows, groups = self._rows_of_replicas(gemm.groups)
        if groups.host_counts is None or any(groups.host_counts):
            self._await_weights()
            rest = dataclasses.replace(gemm, weights=weights, bias=bias, transfer=None)
            _run_from_any_offset(chunks.sliced(rest, rows, groups), engine)
        if sends:
            plans.run(own, engine)

    def run_weight_gradient(self, gemm: WeightGradient, engine: str | None) -> None:
        own, again = self._of_experts(gemm), lambda part: self.run_weight_gradient(part, engine)
        if self._in_chunks(own, gemm, engine, again):
            return
        plans.run(own, engine)
        out, is_fp8 = self._place(gemm.out, self._gradients), isinstance(gemm.x, Fp8Columns)
        rows, groups = self._rows_of_replicas(gemm.groups, may_slice=not is_fp8)
        if groups.host_counts is None or any(groups.host_counts):
            grad, x = (
                each[rows]
                if isinstance(each, Tensor)
                else Fp8Columns(each.values[self._experts :], each.scales[self._experts :])
                for each in (gemm.grad, gemm.x)
            )
            _run_from_any_offset(WeightGradient(grad, x, groups, out, sms=gemm.sms), engine)

    def own_part(self, gradient: Tensor) -> Tensor:
        own = gradient[: self._experts].clone()
        self._place(own, self._gradients).copy_(gradient[self._experts :])
        return own

    def finish_sending(self) -> None:
        """Before the pass's combine. The weights that it sends may be freed afterwards."""
        if self._sending is not None:
            self._sending.wait()

    def add_gradients(self) -> None:
        """After the pass's last combine, by which all replicas have made theirs."""
        if self._gradients:
            self._serve(ReplicaStep.ADD_GRADIENTS, self._gradients, _ALL_BLOCKS)

    def _await_weights(self) -> None:
        if self._sending is not None:
            self._sending.wait()
            self._sending = None
            self._serve(ReplicaStep.AWAIT_WEIGHTS, [], 1)

    def _serve(self, step: ReplicaStep, parts: list[_Part], blocks: int) -> None:
        layer = self._layer
        tables = self._plan, layer.replicas_at, layer.table_words
        where = layer.number, layer.slots, tables, self._memory.addresses
        _core.serve_replicas(layer.communicator, step, *where, parts, blocks)

    def _copy_of(self, operand: Weights | None) -> Weights | None:
        if operand is None:
            return None
        if not isinstance(operand, Tensor):
            values, scales = (
                self._place(t.contiguous(), self._weights) for t in (operand.values, operand.scales)
            )
            return type(operand)(values, scales)
        if _is_transposed(operand):
            return self._place(operand.mT.contiguous(), self._weights).mT
        return self._place(operand.contiguous(), self._weights)

    def _place(self, own: Tensor, parts: list[_Part]) -> Tensor:
        """Gives the replicas' entries for a tensor of this rank's experts."""
        slots, size = self._layer.slots, self._memory.size
        start = first = size * (parts is self._gradients)
        if parts:
            first = parts[-1][2] + slots * parts[-1][1]
            first += -first % ALIGNMENT
        entry_bytes = math.prod(own.shape[1:]) * own.itemsize
        end = first + slots * entry_bytes
        assert end <= start + size, "the replicas' memory was reserved for smaller experts"
        parts.append((own.detach(), entry_bytes, first))
        return self._memory.bytes[first:end].view(own.dtype).view(slots, *own.shape[1:])

    def _of_experts(self, gemm: Any) -> Any:
        (offsets, counts), experts = gemm.groups, self._experts
        groups = Groups(offsets[: experts + 1], counts and counts[:experts])
        return dataclasses.replace(gemm, groups=groups)

    def _rows_of_replicas(self, groups: Groups, may_slice: bool = True) -> tuple[slice, Groups]:
        """Where the host knows their first row, their GEMM starts there, as any engine can take."""
        offsets, counts = groups.offsets[self._experts :], groups.host_counts
        own_counts = counts and counts[self._experts :]
        if not may_slice or (counts is None and not offsets.is_cpu):
            return slice(None), Groups(offsets, own_counts)
        first = sum(groups.counts()[: self._experts])
        return slice(first, None), Groups(offsets - first, own_counts)

    @staticmethod
    def _in_chunks(own: Gemm, gemm: Gemm, engine: str | None, run: Any) -> bool:
        """Runs `gemm` around its transfer, unless the GEMM of the own experts moves all rows."""
        if gemm.transfer is None:
            return False
        plan = plans.choose(own, engine)
        if plan is not DEGENERATE and getattr(plan.engine, "is_fused", False):
            return False
        chunks.run(gemm, run, getattr(plan.engine, "takes_any_offsets", False))
        return True


class LastingCopies(Replicas):
    """For a forward pass whose slots hold their weights already."""

    def __init__(self, layer: Layer, plan: Tensor, operands: list[Any]) -> None:
        super().__init__(layer, plan)
        self._operands = operands

    def send(self, *operands: Weights | None) -> list[Any]:
        return self._operands


def _run_from_any_offset(gemm: Gemm, engine: str | None) -> None:
    if gemm.groups.host_counts is None and gemm.out.is_cuda:
        plan = plans.choose(gemm, engine)
        if plan is not DEGENERATE and not getattr(plan.engine, "takes_any_offsets", False):
            raise Unsupported(plan.name, "replicas in a static call")
    plans.run(gemm, engine)
