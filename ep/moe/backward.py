"""The order of the exchanges and the GEMMs in the experts' backward pass. Each hides a transfer:

GEMM                    with the rows kept              with the input kept
through down            the result's gradient arrives   the same
down's weight gradient  the kept rows are expanded      (later) the rows arrive again
through up                                              the rows' gradient goes back
up's weight gradient    the rows' gradient goes back    (last)

Two buffers in expert layout serve all of them.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

from torch import Tensor

from ep._base.profiling import in_range, profiled
from ep._core import Direction, Phase, Transfer
from ep.exchange.layer import Layer
from ep.gemm import ffn
from ep.moe import operands

_Gradients = tuple[Tensor | None, ...]


class Wanted(NamedTuple):
    tokens: bool  # the same on all ranks
    up: bool
    down: bool
    up_bias: bool
    down_bias: bool


class Kept(NamedTuple):
    index: Tensor
    x: Tensor | None  # the layer's input, if it is to be sent again
    fp8: int  # the format in which it travels
    received: Tensor | None
    preactivation: Tensor | None
    up_bias: Tensor | None
    down_bias: Tensor | None


class _Partial(NamedTuple):
    """What the first GEMM leaves for the weight gradients."""

    grad: Tensor  # of the result, in expert layout
    before: Tensor  # the preactivation's gradient
    activated: Tensor | None


@dataclass(slots=True)
class BackwardPass:
    layer: Layer
    route: Any
    steps: ffn.Backward
    kept: Kept
    wanted: Wanted
    overlaps: bool = False
    # The results.
    dots: Tensor | None = None
    up: Tensor | None = None
    down: Tensor | None = None
    up_bias: Tensor | None = None
    down_bias: Tensor | None = None

    def run(self, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        """Gives the gradients of the tokens and of their weights. Collective."""
        layer, x = self.layer, self.kept.x
        arrived = in_range("combine.backward", layer.redispatch)(self.route, grad)[0]
        self.overlaps, forked = arrived is None, False
        try:
            if x is None:
                y, forked = self._with_kept_rows(arrived)
            else:
                partial, y = self._without_rows(arrived)
        except Exception as error:
            self._refuse(error)
        # With nothing to return the ranks only meet, and so all hear of an error.
        sent = self.route, y, None, None, self.dots, None, self.overlaps or y is None
        combine = in_range("dispatch.backward", layer.combine)
        of_tokens: tuple[Tensor | None, Tensor | None] = (
            layer.communicator.side_stream.join(combine, sent) if forked else combine(*sent)
        )
        if x is not None:
            self._send_rows_again(x, partial, y)
        return of_tokens

    @profiled("experts.backward")
    def _with_kept_rows(self, arrived: Tensor | None) -> tuple[Tensor | None, bool]:
        """Gives the rows' gradient, and whether the side stream may send that."""
        steps, kept, wanted = self.steps, self.kept, self.wanted
        preactivation, rows, expanding = kept.preactivation, None, None
        if wanted.up or preactivation is None:
            rows = self.layer.rows(kept.index.shape[0])
            expanding = self._transfer(Direction.EXPAND, rows, kept.received)
            if preactivation is None:
                preactivation, expanding = steps.recompute(rows, kept.up_bias, expanding), None
        partial = self._through_down(arrived, preactivation, self._visible_rows())
        self._of_down(partial, expanding)
        y, leaving, forked = partial.grad if wanted.tokens else None, None, False
        if y is not None:
            leaving = self._transfer(Direction.COMBINE, y) if self.overlaps else None
            steps.through_up(partial.before, y, None if wanted.up else leaving)
            forked = wanted.up and not self.overlaps and self.layer.communicator.side_stream.fork()
        if wanted.up:
            assert rows is not None
            self.up = steps.of_up(partial.before, rows, leaving)
        return y, forked

    @profiled("experts.backward")
    def _without_rows(self, arrived: Tensor | None) -> tuple[_Partial, Tensor | None]:
        assert self.kept.preactivation is not None
        rows, y = self.layer.rows(self.kept.index.shape[0]), None
        partial = self._through_down(arrived, self.kept.preactivation, rows)
        if self.wanted.tokens:
            y = self._visible_rows()
            leaving = self._transfer(Direction.COMBINE, y) if self.overlaps else None
            self.steps.through_up(partial.before, y, leaving)
        return partial, y

    def _send_rows_again(self, x: Tensor, partial: _Partial, spare: Tensor | None) -> None:
        """Even for frozen weights, since those may differ between ranks."""
        layer, code, dtype = self.layer, self.kept.fp8, partial.grad.dtype
        arrived, scales, _ = layer.redispatch(self.route, x.to(dtype), None, code)
        try:
            rows = layer.rows(len(partial.grad)) if spare is None else spare
            arriving = self._arriving(rows, operands.dequantized(arrived, scales, code, dtype))
            in_range("experts.backward", self._of_down)(partial, arriving)
            if self.wanted.up:
                self.up = in_range("experts.backward", self.steps.of_up)(partial.before, rows)
        except Exception as error:
            self._refuse(error)
        layer.combine(self.route, None, ends_overlap=True)

    def _through_down(
        self, arrived: Tensor | None, preactivation: Tensor, grad: Tensor
    ) -> _Partial:
        steps, wanted = self.steps, self.wanted
        before, activated, self.dots = steps.through_down(
            grad,
            preactivation,
            self.kept.down_bias,
            for_down=wanted.down,
            for_weights=wanted.tokens and steps.weights is not None,
            transfer=self._arriving(grad, arrived),
        )
        if wanted.up_bias:
            self.up_bias = ffn.bias_gradient(before, steps.groups)
        if wanted.down_bias:
            self.down_bias = steps.of_down_bias(grad)
        return _Partial(grad, before, activated)

    def _of_down(self, partial: _Partial, transfer: Transfer | None) -> None:
        if partial.activated is not None:
            self.down = self.steps.of_down(partial.grad, partial.activated, transfer)
        elif transfer is not None:
            transfer.run()

    def _visible_rows(self) -> Tensor:
        """Peers read them in place, unless a transfer sends them."""
        count = self.kept.index.shape[0]
        return self.layer.rows(count) if self.overlaps else self.layer.empty(count, self.route[4])

    def _arriving(self, rows: Tensor, arrived: Tensor | None) -> Transfer:
        direction = Direction.DISPATCH if arrived is None else Direction.EXPAND
        return self._transfer(direction, rows, arrived)

    def _transfer(
        self, direction: Direction, rows: Tensor, received: Tensor | None = None
    ) -> Transfer:
        tables = self.steps.groups.offsets, self.route[1], self.kept.index
        return self.layer.transfer(direction, tables, rows, received)

    def _refuse(self, error: Exception) -> NoReturn:
        self.layer.refuse(Phase.COMBINE_START, error, self.route[4], self.route[0])
