"""The order of the exchanges and the GEMMs in the experts' backward pass.

The result's gradient arrives under the first GEMM. The rows' gradient goes back under a weight
gradient, which no peer waits for. If the layer kept its input in place of its rows, those arrive
again under the other weight gradient.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

from torch import Tensor

from ep._base.profiling import in_range, profiled
from ep._core import Direction, Phase, Transfer
from ep.exchange import fp8
from ep.exchange.layer import Layer
from ep.gemm import ffn

_Gradients = tuple[Tensor | None, ...]
_Rows = tuple[Tensor, Transfer | None]  # with the transfer that has yet to move them


class Wanted(NamedTuple):
    tokens: bool  # the same on all ranks
    up: bool
    down: bool
    up_bias: bool
    down_bias: bool


class _Operands(NamedTuple):
    """Of the parameters' gradients."""

    grad: Tensor  # of the result
    before: Tensor  # the preactivation's gradient
    activated: Tensor | None


@dataclass(slots=True)
class BackwardPass:
    layer: Layer
    route: Any
    steps: ffn.Backward
    wanted: Wanted

    def run(
        self,
        grad: Tensor,
        preactivation: Tensor,
        down_bias: Tensor | None,
        rows: Tensor | None,
        x: Tensor | None,
        code: int,
    ) -> tuple[_Gradients, _Gradients]:
        """Those of the tokens and their weights, and those of the parameters. Collective.

        With `x`, the rows are sent again, in the FP8 format `code` if that is not 0.
        """
        layer, wanted, side_stream = self.layer, self.wanted, self.layer.communicator.side_stream
        arrived = in_range("combine.backward", layer.redispatch)(self.route, grad)[0]
        overlaps, hides = arrived is None, x is None and (wanted.up or wanted.down)
        try:
            operands, (y, leaving), dots = self._of_rows(arrived, preactivation, down_bias, hides)
            forked = hides and not overlaps and side_stream.fork()
            if x is None:
                of_network = self._of_network(operands, rows, leaving)
        except Exception as error:
            self._refuse(error)
        # With nothing to return the ranks only meet, and so all hear of an error.
        sent = self.route, y, None, None, dots, None, overlaps or y is None
        combine = in_range("dispatch.backward", layer.combine)
        of_tokens = side_stream.join(combine, sent) if forked else combine(*sent)
        if x is not None:
            of_network = self._with_rows_sent_again(operands, x, code)
        return of_tokens, of_network

    @profiled("experts.backward")
    def _of_rows(
        self, arrived: Tensor | None, preactivation: Tensor, down_bias: Tensor | None, hides: bool
    ) -> tuple[_Operands, _Rows | tuple[None, None], Tensor | None]:
        """If a weight gradient `hides` the combine, its transfer is left for that."""
        steps, wanted, (grad, arriving) = self.steps, self.wanted, self._arriving(arrived)
        before, activated, dots = steps.through_down(
            grad,
            preactivation,
            down_bias,
            for_down=wanted.down,
            for_weights=wanted.tokens and steps.weights is not None,
            transfer=arriving,
        )
        operands = _Operands(grad, before, activated)
        if not wanted.tokens:
            return operands, (None, None), None
        leaving = None if arriving is None else self._transfer(Direction.COMBINE)
        y = self.layer.empty(len(before), self.route[4]) if leaving is None else leaving.rows
        steps.through_up(before, y, None if hides else leaving)
        return operands, (y, leaving if hides else None), dots

    @profiled("experts.backward")
    def _of_network(
        self, operands: _Operands, rows: Tensor | None, transfer: Transfer | None
    ) -> _Gradients:
        """One of the weight gradients takes the transfer: the longer one, unless it needs it."""
        steps, wanted, (grad, before, activated) = self.steps, self.wanted, operands
        brings_rows = transfer is not None and transfer.rows is rows
        first, second = (transfer, None) if brings_rows or not wanted.up else (None, transfer)
        for_up = for_down = None
        if activated is not None:
            for_down = steps.of_down(grad, activated, first)
        elif first is not None:
            first.run()
        if wanted.up:
            assert rows is not None
            for_up = steps.of_up(before, rows, second)
        return (
            for_up,
            for_down,
            ffn.bias_gradient(before, steps.groups) if wanted.up_bias else None,
            steps.of_down_bias(grad, len(before)) if wanted.down_bias else None,
        )

    def _with_rows_sent_again(self, operands: _Operands, x: Tensor, code: int) -> _Gradients:
        """Even for frozen weights, since those may differ between ranks."""
        layer, dtype = self.layer, operands.grad.dtype
        arrived, scales, _ = layer.redispatch(self.route, x.to(dtype), None, code)
        try:
            if code:
                arrived = fp8.dequantize(arrived, scales, fp8.format_of(code).block, dtype)
            of_network = self._of_network(operands, *self._arriving(arrived))
        except Exception as error:
            self._refuse(error)
        layer.combine(self.route, None, ends_overlap=True)
        return of_network

    def _arriving(self, arrived: Tensor | None) -> _Rows:
        if arrived is not None:
            return arrived, None
        transfer = self._transfer(Direction.DISPATCH)
        return transfer.rows, transfer

    def _transfer(self, direction: Direction) -> Transfer:
        assert self.steps.index is not None
        tables = self.steps.groups.offsets, self.route[1], self.steps.index
        return self.layer.transfer(direction, tables, None)

    def _refuse(self, error: Exception) -> NoReturn:
        self.layer.refuse(Phase.COMBINE_START, error, self.route[4], self.route[0])
