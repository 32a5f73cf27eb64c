"""The order of the exchanges and the GEMMs in the experts' backward pass. Each hides a transfer:

GEMM                    with the rows kept              with the input kept
through down            the result's gradient arrives   the same
down's weight gradient  the kept rows are expanded      (later) the rows arrive again
through up                                              the rows' gradient goes back
up's weight gradient    the rows' gradient goes back    (last)

Two buffers in expert layout serve all of them, and with FP8 rows a third.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ep._base.profiling import in_range, profiled
from ep._core import Direction, Phase, Transfer
from ep.balance.replicas import Replicas
from ep.exchange.fp8 import PACKED
from ep.exchange.layer import Layer
from ep.gemm import ffn
from ep.moe import operands, schedule
from ep.moe.forward import Kept
from ep.moe.operands import Precision
from ep.moe.schedule import Call


class Wanted(NamedTuple):
    tokens: bool  # the same on all ranks
    up: bool
    down: bool
    up_bias: bool
    down_bias: bool


class _Partial(NamedTuple):
    """What the first GEMM leaves for the weight gradients."""

    grad: Tensor  # of the result, in expert layout
    before: Tensor  # the preactivation's gradient
    activated: Tensor | None


@dataclass(slots=True)
class BackwardPass:
    """Of a batch, or of a half."""

    layer: Layer
    route: Any
    steps: ffn.Backward
    kept: Kept
    wanted: Wanted
    grad: Tensor
    x: Tensor | None  # the layer's input, if it is to be sent again
    precision: Precision
    biases: tuple[Tensor | None, Tensor | None]
    replicas: Replicas | None
    overlaps: bool = False
    dots: Tensor | None = None
    # The gradients.
    of_tokens: tuple[Tensor | None, Tensor | None] = (None, None)
    up: Tensor | None = None
    down: Tensor | None = None
    up_bias: Tensor | None = None
    down_bias: Tensor | None = None

    @property
    def _code(self) -> int:
        """The format of the rows that the GEMMs take, and in which the gradient travels."""
        return PACKED if self.precision.rows == PACKED else 0

    def first_call(self) -> Call:
        redispatch = in_range("combine.backward", self.layer.redispatch)
        # An owner adds what its replicas make, so all ranks must want the same gradients.
        choices = *self.wanted, self.x is None, self.kept.preactivation is None, True
        signature = sum(each << bit for bit, each in enumerate(choices)) if self.replicas else 0
        sent = self.route, self.grad, None, self._code, None, None, signature
        return Call(redispatch, sent, Phase.REDISPATCH, self.kept.plan)

    def from_first_call(self) -> schedule.Pass:
        yield from self.after_first_call((yield self.first_call()))

    def after_first_call(self, got: Any) -> schedule.Pass:
        self.overlaps, plan, beside = got[0] is None, self.kept.plan, None
        arrived = operands.for_transfer(self.layer, got[0], got[1], self._code)
        if self.replicas is not None:
            self.steps.send_weights(self.biases, self.kept.preactivation is None, self.grad.dtype)
        if self.x is None:
            y, beside = self._with_kept_rows(arrived)
        else:
            partial, y = self._without_rows(arrived)
        if self.replicas is not None:
            self.replicas.finish_sending()
        # With nothing to return the ranks only meet, and so all hear of an error.
        sent = self.route, y, None, None, self.dots, None, self.overlaps or y is None
        packs_sums = self.precision.packs_sums
        combine = in_range("dispatch.backward", self.layer.combine)
        self.of_tokens = yield Call(combine, (*sent, packs_sums), Phase.COMBINE_START, plan, beside)
        if self.x is not None:  # even for frozen weights, since those may differ between ranks
            again = self.route, self.x, None, self.precision.rows
            arrived, scales, _ = yield Call(self.layer.redispatch, again, Phase.REDISPATCH, plan)
            self._with_new_rows(arrived, scales, partial, y)
            meeting = self.route, None, None, None, None, None, True
            yield Call(self.layer.combine, meeting, Phase.COMBINE_START, plan)

    @profiled("experts.backward")
    def _with_kept_rows(
        self, arrived: Tensor | None
    ) -> tuple[Tensor | None, Callable[[], None] | None]:
        """Gives the rows' gradient, and what is left to run beside the call that sends it."""
        steps, kept, wanted = self.steps, self.kept, self.wanted
        preactivation, rows, expanding = kept.preactivation, None, None
        if wanted.up or preactivation is None:
            rows = self._empty_rows()
            expanding = self._transfer(Direction.EXPAND, rows, kept.received)
            if preactivation is None:
                preactivation = steps.recompute(rows, self.biases[0], expanding, self.grad.dtype)
                expanding = None
        grad = self._empty_rows() if self._code else self._visible_rows()
        partial = self._through_down(arrived, preactivation, grad)
        self._of_down(partial, expanding)
        y = leaving = None
        if wanted.tokens:
            y = self._visible_rows() if self._code else grad
            leaving = self._leaving(y)
            steps.through_up(partial.before, y, None if wanted.up else leaving)
        if wanted.up:
            assert rows is not None
            # The combine is what tells an owner that its replicas' gradients are done.
            may_overlap = self.layer.communicator.has_links and self.replicas is None
            if y is not None and leaving is None and may_overlap:
                return y, functools.partial(self._of_up_beside_call, partial.before, rows)
            self.up = steps.of_up(partial.before, rows, leaving)
        return y, None

    @profiled("experts.backward")
    def _of_up_beside_call(self, before: Tensor, rows: Tensor) -> None:
        self.steps.sms = self.layer.gemm_sms(len(self.grad), beside_call=True)
        self.up = self.steps.of_up(before, rows)

    @profiled("experts.backward")
    def _without_rows(self, arrived: Tensor | None) -> tuple[_Partial, Tensor | None]:
        assert self.kept.preactivation is not None
        rows, y = self._empty_rows(), None
        partial = self._through_down(arrived, self.kept.preactivation, rows)
        if self.wanted.tokens:
            y = self._visible_rows()
            self.steps.through_up(partial.before, y, self._leaving(y))
        return partial, y

    @profiled("experts.backward")
    def _with_new_rows(
        self, arrived: Any, scales: Tensor | None, partial: _Partial, spare: Tensor | None
    ) -> None:
        rows = self._empty_rows() if spare is None or self._code else spare
        arrived = operands.for_transfer(self.layer, arrived, scales, self.precision.rows)
        self._of_down(partial, self._arriving(rows, arrived))
        if self.wanted.up:
            self.up = self.steps.of_up(partial.before, rows)

    def _through_down(
        self, arrived: Tensor | None, preactivation: Tensor, grad: Tensor
    ) -> _Partial:
        steps, wanted = self.steps, self.wanted
        before, activated, self.dots = steps.through_down(
            grad,
            preactivation,
            self.biases[1],
            for_down=wanted.down,
            for_weights=wanted.tokens and steps.weights is not None,
            transfer=self._arriving(grad, arrived),
        )
        if wanted.up_bias:
            self.up_bias = steps.of_up_bias(before)
        if wanted.down_bias:
            self.down_bias = steps.of_down_bias(grad)
        return _Partial(grad, before, activated)

    def _of_down(self, partial: _Partial, transfer: Transfer | None) -> None:
        if partial.activated is not None:
            self.down = self.steps.of_down(partial.grad, partial.activated, transfer)
        elif transfer is not None:
            transfer.run()

    def _empty_rows(self) -> Tensor:
        return operands.empty_rows(self.layer, self.kept.row_index.shape[0], self._code)

    def _visible_rows(self) -> Tensor:
        """Peers read them in place, unless a transfer sends them."""
        count = self.kept.row_index.shape[0]
        return self.layer.rows(count) if self.overlaps else self.layer.empty(count, self.route[4])

    def _arriving(self, rows: Tensor, arrived: Tensor | None) -> Transfer:
        direction = Direction.DISPATCH if arrived is None else Direction.EXPAND
        return self._transfer(direction, rows, arrived)

    def _leaving(self, rows: Tensor) -> Transfer | None:
        return self._transfer(Direction.COMBINE, rows) if self.overlaps else None

    def _transfer(
        self, direction: Direction, rows: Tensor, received: Tensor | None = None
    ) -> Transfer:
        tables = self.steps.groups.offsets, self.kept.arrivals, self.kept.row_index
        packs_sums = self.precision.packs_sums and direction is Direction.COMBINE
        return self.layer.transfer(direction, tables, rows, received, None, packs_sums)


def run(first: BackwardPass, second: BackwardPass | None = None) -> tuple[Tensor | None, ...]:
    """The gradients of the tokens and of their weights; then the parameters'. Collective."""
    call = first.first_call()
    steps = first.after_first_call(call.function(*call.arguments))
    if second is None:
        schedule.run_whole(first.layer, steps, first.route[4], first.kept.plan)
        if first.replicas is not None:
            first.replicas.add_gradients()
        return *first.of_tokens, first.up, first.down, first.up_bias, first.down_bias
    schedule.run_halves(first.layer, steps, second.from_first_call())
    of_tokens: Any = zip(first.of_tokens, second.of_tokens, strict=True)
    of_parameters = (
        (getattr(first, name), getattr(second, name)) for name in Wanted._fields if name != "tokens"
    )
    return (
        *(None if pair[0] is None else torch.cat(pair) for pair in of_tokens),
        *(None if own is None else own.add_(other) for own, other in of_parameters),
    )
